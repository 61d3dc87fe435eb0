"""The checks that decide a verification."""

import torch
from torch import Tensor

from frcnn2trt.verify.clipping import MAX_CLIPPED
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.reference import FP16_MAX
from frcnn2trt.verify.report import REFERENCE, Report


def malformed(outputs: dict[str, Tensor], batch: int) -> str | None:
    """How one batch's outputs break the contract, if they do."""
    counts, boxes, scores, labels = (outputs[name] for name in ("num_dets", "det_boxes", "det_scores", "det_classes"))
    rows = (batch, scores.shape[-1])
    if (counts.shape, boxes.shape, scores.shape, labels.shape) != ((batch, 1), (*rows, 4), rows, rows):
        return f"have the wrong shapes for a batch of {batch}"
    if not (boxes.isfinite().all() and scores.isfinite().all()):
        return "hold NaN or infinity"
    if counts.min() < 0 or counts.max() > rows[1]:
        return "have num_dets out of range"
    unused = torch.arange(rows[1]) >= counts
    if boxes[unused].any() or scores[unused].any() or labels[unused].any():
        return "are not zero past num_dets"
    return "are not in descending order of score" if (scores.diff(dim=1) > 0).any() else None


def disagreement(report: Report, artefact: str) -> str | None:
    tally = report.artefacts[artefact]
    if tally.unmatched > report.unmatched_allowed:
        return f"{tally.unmatched:,} {artefact} detections are unmatched, and {report.unmatched_allowed:,} may be."
    if not tally.matched and (tally.detections or report.reference_detections):
        return f"No {artefact} detection matches torchvision's."
    return None


def judge(report: Report, peaks: dict[str, float], evidence: Evidence) -> list[str]:
    failures = [problem for artefact in report.artefacts if (problem := disagreement(report, artefact))]
    if "engine" in report.artefacts and disagreement(report, "engine") and not disagreement(report, "onnx"):
        failures.append("The ONNX graph agrees, so the fault is in the engine. Try precision: fp32 or another backend.")
    if not report.reference_detections and not any(tally.detections for tally in report.artefacts.values()):
        failures.append(
            "Neither side detected anything, so nothing was compared. Pass --images that show your objects."
        )
    if overflow := next(((layer, peak) for layer, peak in peaks.items() if not peak <= FP16_MAX), None):
        failures.append(
            f"FP16 range overflow: {overflow[0]} reaches {overflow[1]:.3g}, and FP16 ends at {FP16_MAX:.0f}. "
            "A GPU would give wrong results even where ONNX Runtime does not. Use precision: fp32."
        )
    if report.int8_clipping and report.int8_clipping[1] > MAX_CLIPPED:
        failures.append("These images exceed the ranges that INT8 was calibrated to. Calibrate on images like these.")
    for side, accuracy in report.accuracy.items():
        if (drop := report.accuracy[REFERENCE].map - accuracy.map) > evidence.max_map_drop:
            failures.append(
                f"The {side} mAP is {drop:.4f} below torchvision's; --max-map-drop is {evidence.max_map_drop:g}."
            )
    if evidence.require_engine and report.why_no_engine:
        failures.append(f"--require-engine was given, but no engine ran, because {report.why_no_engine}.")
    return failures

"""The third step: judging how the sides differ."""

from collections.abc import Iterator

from frcnn2trt.judge.checks import blind_spots, disagreements
from frcnn2trt.judge.failures import Failure, FailureKind
from frcnn2trt.judge.tolerances import FP16_MAX, MAX_CLIPPED
from frcnn2trt.reference.comparison import Comparison
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.report import ENGINE, ONNX, Report


def judge(report: Report, comparison: Comparison, evidence: Evidence, peaks: dict[str, float]) -> None:
    """Adds the failures and the caveats to `report`."""
    report.failures += [Failure(FailureKind.MALFORMED, text, name) for name, text in comparison.malformed.items()]
    report.failures += [Failure(FailureKind.BUDGET, each.advice) for each in report.budgets if each.exceeded]
    if not (report.baseline and report.baseline.replaces_matching):
        report.failures += _agreement(report, comparison)
        report.caveats += blind_spots(report.artefacts[ONNX], report.tolerance, comparison.contract.names_by_label)
    report.failures += _ranges(report, peaks)
    if not report.reference_detections and not any(stats.detections for stats in report.artefacts.values()):
        message = "Neither side detected anything, so nothing was compared. Pass --images that show your objects."
        report.failures.append(Failure(FailureKind.NOTHING_COMPARED, message))
    if evidence.require_engine and report.why_no_engine:
        message = f"--require-engine was given, but no engine ran, because {report.why_no_engine}."
        report.failures.append(Failure(FailureKind.NO_ENGINE, message, ENGINE))


def _agreement(report: Report, comparison: Comparison) -> list[Failure]:
    all_stats = report.artefacts.items()
    failures = [
        each for name, stats in all_stats for each in disagreements(name, stats, report.tolerance, report.classes)
    ]
    if not any(budget.exceeded for budget in report.budgets):  # that would be the cause, and is named already
        message = f"A stage that is FP32 in every precision departs from {report.reference_title}, "
        failures += [Failure(FailureKind.STAGE, message + str(each), ONNX) for each in comparison.departures.values()]
    if {failure.artefact for failure in failures} == {ENGINE}:
        message = "The ONNX graph agrees, so the fault is in the engine. Try precision: fp32 or another backend."
        failures.append(Failure(failures[0].kind, message, ENGINE))
    return failures


def _ranges(report: Report, peaks: dict[str, float]) -> Iterator[Failure]:
    if layer := next((layer for layer, peak in peaks.items() if not peak <= FP16_MAX), None):
        yield Failure(
            FailureKind.FP16_OVERFLOW,
            f"FP16 range overflow: {layer} reaches {peaks[layer]:.3g}, and FP16 ends at {FP16_MAX:.0f}. "
            "A GPU would give wrong results even where ONNX Runtime does not. Use precision: fp32.",
        )
    if report.int8_clipping and report.int8_clipping[1] > MAX_CLIPPED:
        message = "These images exceed the ranges that INT8 was calibrated to. Calibrate on images like these."
        yield Failure(FailureKind.INT8_CLIPPING, message)

"""The third step: judging the figures."""

from collections.abc import Iterator

from frcnn2trt.base.errors import first_few
from frcnn2trt.verify.comparison import Comparison
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.failures import Failure, FailureKind
from frcnn2trt.verify.judge_agreement import blind_spots, disagreements
from frcnn2trt.verify.report import BASELINE, REFERENCE, Report
from frcnn2trt.verify.sides import ENGINE, ONNX
from frcnn2trt.verify.tolerances import FP16_MAX, MAX_CLIPPED

NEAR_ZERO_MAP = 0.02


def judge(report: Report, comparison: Comparison, evidence: Evidence, peaks: dict[str, float]) -> None:
    """Adds the failures and the caveats to `report`."""
    report.failures += [Failure(FailureKind.MALFORMED, text, name) for name, text in comparison.malformed.items()]
    report.failures += [Failure(FailureKind.BUDGET, each.advice) for each in report.budgets if each.exceeded]
    if BASELINE not in report.accuracy:
        report.failures += _agreement(report, comparison)
        report.caveats += blind_spots(report.artefacts[ONNX], report.tolerance, report.classes)
    report.failures += [*_ranges(report, peaks), *_accuracy(report, comparison, evidence)]
    report.caveats += _classes_never_found(report)
    if not report.reference_detections and not any(tally.detections for tally in report.artefacts.values()):
        message = "Neither side detected anything, so nothing was compared. Pass --images that show your objects."
        report.failures.append(Failure(FailureKind.NOTHING_COMPARED, message))
    if evidence.require_engine and report.why_no_engine:
        message = f"--require-engine was given, but no engine ran, because {report.why_no_engine}."
        report.failures.append(Failure(FailureKind.NO_ENGINE, message, ENGINE))


def _agreement(report: Report, comparison: Comparison) -> list[Failure]:
    tallies = report.artefacts.items()
    failures = [
        each for name, tally in tallies for each in disagreements(name, tally, report.tolerance, report.classes)
    ]
    if not any(budget.exceeded for budget in report.budgets):  # that would be the cause, and is named already
        message = "A stage that is FP32 in every precision departs from torchvision, {}"
        failures += [Failure(FailureKind.STAGE, message.format(each), ONNX) for each in comparison.departures.values()]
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


def _accuracy(report: Report, comparison: Comparison, evidence: Evidence) -> Iterator[Failure]:
    if not report.accuracy:
        return
    standard = BASELINE if BASELINE in report.accuracy else REFERENCE
    owner = "the baseline's" if standard == BASELINE else "torchvision's"
    for name in report.artefacts:
        ours = report.accuracy[name]
        for measure, value in ours.measures.items():
            if (drop := report.accuracy[standard].measures.get(measure, value) - value) > evidence.max_map_drop:
                message = (
                    f"The {name} {measure} is {drop:.4f} below {owner}; --max-map-drop is {evidence.max_map_drop:g}."
                )
                yield Failure(FailureKind.MAP_DROP, message, name)
        floor = NEAR_ZERO_MAP if evidence.min_map is None else evidence.min_map
        if ours.map < floor:
            limit = "next to nothing" if evidence.min_map is None else f"below --min-map {floor:g}"
            message = f"The {name} mAP is {ours.map:.3f}, {limit}. {_likely_cause(report, comparison, evidence)}"
            yield Failure(FailureKind.MAP_LOW, message, name)


def _likely_cause(report: Report, comparison: Comparison, evidence: Evidence) -> str:
    assert evidence.dataset is not None
    theirs = report.accuracy[REFERENCE]
    if theirs.map - min(report.accuracy[name].map for name in report.artefacts) > evidence.max_map_drop:
        return f"torchvision gets {theirs.map:.3f} with this config, so the conversion loses some of it."
    if problem := evidence.dataset.annotations.box_format_problem():
        return f"torchvision gets the same. {problem}"
    if theirs.map50_ignoring_class > 2 * theirs.map50 + NEAR_ZERO_MAP:
        return (
            f"Ignoring classes, mAP50 is {theirs.map50_ignoring_class:.2f}, so the objects are found under the wrong "
            "ids. Check the order of model.classes, and the categories of the annotations."
        )
    if comparison.stretched:
        return "torchvision gets the same on these stretched frames. Try input.size: any, or the frames' own size."
    return (
        "torchvision gets the same with this config, so check it against your training script. "
        "`frcnn2trt init --images --annotations` looks for the settings."
    )


def _classes_never_found(report: Report) -> list[str]:
    by_class = report.accuracy[ONNX].per_class if report.accuracy else {}
    if never := [name for name, precision in by_class.items() if precision == 0]:
        return [
            f"These labelled classes are never found: {first_few(never)}. Check the order of model.classes, the "
            "categories' ids, and that frames are not stretched."
        ]
    return []

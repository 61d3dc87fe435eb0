"""`verify DIR`: an output folder on the machine that will run it. It needs no torch, and no config."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from itertools import cycle, groupby, islice

from frcnn2trt.artefact.folder import Source
from frcnn2trt.base.batching import batches
from frcnn2trt.base.progress import Progress, Stage
from frcnn2trt.data.images import NamedImage
from frcnn2trt.judge.agreement import Agreement
from frcnn2trt.judge.checks import blind_spots, disagreements, malformed
from frcnn2trt.judge.failures import Failure, FailureKind
from frcnn2trt.judge.match_stats import Sample
from frcnn2trt.judge.sources import Recording
from frcnn2trt.judge.tolerances import TOLERANCES
from frcnn2trt.runtime.detector import Detector
from frcnn2trt.runtime.feed import make_feed, padded_size, read_outputs, scale_of, size_of
from frcnn2trt.runtime.loading import NoEngineError, open_engine
from frcnn2trt.runtime.onnx_runner import OnnxRunner
from frcnn2trt.runtime.runner import Runner
from frcnn2trt.spec.contract import Contract, Cutoffs
from frcnn2trt.spec.kinds.kind import Detections, select
from frcnn2trt.verify.accuracy import Baseline, add_accuracy, against_baseline
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.expected import add_expected
from frcnn2trt.verify.record import record_verdict
from frcnn2trt.verify.report import ENGINE, ONNX, Proof, Report


def verify_folder(source: Source, evidence: Evidence, progress: Progress, baseline: Baseline | None = None) -> Report:
    """The engine against ONNX Runtime, at the smallest and the largest batch, and both against any other evidence."""
    contract = source.contract
    manifest = source.artefacts.manifest if source.artefacts else None
    # An older folder did not record these. With no threshold, no lone box is excused.
    cutoffs = (manifest and manifest.cutoffs) or Cutoffs(0.0, 1.0, contract.detections)
    with progress.stage("Verify") as stage, ExitStack() as stack:
        runners: dict[str, Runner] = {}
        why_no_engine = None
        try:
            runners[ENGINE] = stack.enter_context(closing(open_engine(source)))
        except NoEngineError as error:
            why_no_engine = error.reason
        graph = runners[ONNX] = stack.enter_context(closing(OnnxRunner(source.model, frugal=True)))
        report = Report(
            contract.precision,
            TOLERANCES[contract.precision],
            contract.classes,
            {},
            why_no_engine,
            [],
            list(evidence.notes),
            reference=ONNX,
            proof=Proof.GRAPH,
        )
        # Accuracy alone does not show that a graph is its model, so with no engine labels earn no pass.
        has_evidence = evidence.expected or baseline
        if why_no_engine and (evidence.require_engine or not has_evidence):
            fix = "" if evidence.require_engine else " Without one, pass --expected, or verify with the config."
            report.failures.append(
                Failure(FailureKind.NO_ENGINE, f"No engine ran, because {why_no_engine}.{fix}", ENGINE)
            )
        if has_evidence or evidence.has_ground_truth or not why_no_engine:
            sides = _compare(report, runners, evidence, contract, cutoffs, stage)
            if evidence.expected:
                detector = Detector(graph, contract)
                add_expected(report, evidence, sides, lambda frame: detector.detect([frame])[0], contract, cutoffs)
            if baseline:
                report.baseline = against_baseline(
                    baseline, evidence, manifest.weights_sha256 if manifest else None, cutoffs.score_thresh
                )
            if evidence.has_ground_truth or baseline:
                add_accuracy(report, evidence, sides, contract, baseline)
            # A pass against a baseline alone says nothing of the conversion, so it is not recorded.
            if (
                ENGINE in runners
                or evidence.expected
                or any(each.kind != FailureKind.NO_ENGINE for each in report.failures)
            ):
                record_verdict(report, source, evidence)
        stage.result = f"{'passed' if report.passed else 'FAILED'}: {report.headline()}"
    return report


def _compare(
    report: Report, runners: dict[str, Runner], evidence: Evidence, contract: Contract, cutoffs: Cutoffs, stage: Stage
) -> dict[str, Recording]:
    """Fills the report in. Returns each side that ran on every image, the graph first."""
    limits = contract.input.batch
    runner = runners.get(ENGINE, runners[ONNX])
    sizes = {ENGINE: limits.min} if ENGINE in runners else {}
    if not limits.fixed:
        sizes[f"{ENGINE if sizes else ONNX}_batch_{limits.max}"] = limits.max
    agreements = {
        name: Agreement(f"{runner.title}, in batches of {size}", report.tolerance, cutoffs, contract.kinds[1:])
        for name, size in sizes.items()
    }
    sides = {name: Recording(name) for name in (ONNX, *(sizes if ENGINE in runners else ()))}
    scales = []
    for number, group in enumerate(_groups(evidence.read(contract), contract)):
        stage.update(group[0].name, report.images, evidence.count)
        found = {ONNX: _run(report, ONNX, runners[ONNX], group, limits.min, contract)}
        if ENGINE in runners or number == 0:  # a CPU is slow at the largest batch, so it shows only one
            found |= {name: _run(report, name, runner, group, size, contract) for name, size in sizes.items()}
        for index, (name, frame) in enumerate(group):
            theirs = found[ONNX][index]
            for side, results in found.items():
                if side in agreements:
                    agreements[side].add(
                        Sample(name, size_of(frame), theirs, select(theirs, slice(0)), frame), results[index]
                    )
                if side in sides:
                    sides[side].add(name, size_of(frame), results[index], contract.mask_pasting)
            report.images += 1
            report.reference_detections += len(theirs["scores"])
            report.stretched += contract.input.size not in (None, size_of(frame))
            scales.append(scale_of(size_of(frame), contract))
    report.smallest_scale = min(scales)
    for name, agreement in agreements.items():
        report.artefacts[name] = agreement.result()
        report.failures += disagreements(name, report.artefacts[name], report.tolerance, contract.classes)
    if ENGINE in runners:
        report.caveats += blind_spots(report.artefacts[ENGINE], report.tolerance, contract.names_by_label)
    if not report.reference_detections:
        message = "The graph detects nothing, so nothing was compared. Pass --images that show your objects."
        report.failures.append(Failure(FailureKind.NOTHING_COMPARED, message))
    return sides


def _groups(images: Iterable[NamedImage], contract: Contract) -> Iterable[list[NamedImage]]:
    """Up to a largest batch of images that are padded alike, so that each gives what it would give alone."""
    for _, alike in groupby(images, lambda image: padded_size([size_of(image.frame)], contract)):
        yield from batches(alike, [contract.input.batch.max])


def _run(
    report: Report, side: str, runner: Runner, group: list[NamedImage], size: int, contract: Contract
) -> list[Detections]:
    """In batches of exactly `size`, filled by repeating images."""
    results = []
    for batch in batches(group, [size]):
        frames = [image.frame for image in islice(cycle(batch), size)]
        outputs, problem = malformed(runner(make_feed(frames, contract)), size, contract)
        if problem and not any(
            each.kind == FailureKind.MALFORMED and each.artefact == side for each in report.failures
        ):
            report.failures.append(
                Failure(FailureKind.MALFORMED, f"The {side} outputs for {batch[0].name} {problem}.", side)
            )
        if "det_exact" in outputs and not problem and not outputs["det_exact"].all():
            message = "A budget ran out, so boxes may be missing. `verify CONFIG` gives the value to set."
            report.failures += [] if message in report.failures else [Failure(FailureKind.BUDGET, message)]
        results += read_outputs(outputs, [size_of(image.frame) for image in batch], contract)
    return results

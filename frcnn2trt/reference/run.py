"""A verification from end to end: run both runs, compare, and judge."""

import dataclasses
from collections.abc import Iterator, Sequence

from frcnn2trt.artefact.folder import Source
from frcnn2trt.artefact.onnx_file import graph_inputs, graph_outputs, read_contract
from frcnn2trt.base.errors import InputError, first_few
from frcnn2trt.base.progress import Progress
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.exporter.assemble import StaticModel, assemble, form_of
from frcnn2trt.exporter.pipeline import Prepared
from frcnn2trt.exporter.staleness import weights_hash
from frcnn2trt.judge.failures import Failure, FailureKind
from frcnn2trt.model.build import BuiltModel
from frcnn2trt.reference.comparison import Comparison
from frcnn2trt.reference.paired_runs import open_runs
from frcnn2trt.reference.reference import reference_for
from frcnn2trt.reference.stage_errors import diagnose
from frcnn2trt.reference.verdict import judge
from frcnn2trt.spec.contract import are_named
from frcnn2trt.verify.accuracy import Baseline, add_accuracy, against_baseline, record_baseline
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.expected import add_expected
from frcnn2trt.verify.report import ONNX, ROUNDED, Proof, Report


def model_as_baseline(prepared: Prepared, images: ImageFiles | None, progress: Progress) -> Baseline:
    """A config's untouched model, on frames as its graph would see them."""
    contract = prepared.static.contract.model_copy(update={"precision": "fp32", "vectors": {}})
    detect = reference_for(prepared.built, contract).detect
    return record_baseline(detect, contract, prepared.sources["weights"], images, progress)


def verify_source(
    built: BuiltModel,
    static: StaticModel,
    source: Source,
    evidence: Evidence,
    progress: Progress,
    baseline: Baseline | None = None,
    known_failures: Sequence[Failure] = (),
) -> Report:
    """Compare a graph, and its engine if that runs, with the eager model and with the other evidence."""
    with progress.stage("Verify") as stage:
        notes = list(evidence.notes)
        as_exported = _as_the_file_is(static, source, notes)
        contract = as_exported.contract
        cutoffs = built.description.detections.cutoffs
        runs = open_runs(reference_for(built, contract), as_exported, source)
        try:
            comparison = Comparison(runs, recording=bool(evidence.dataset or evidence.expected or baseline))
            done = 0
            for batch in runs.run(evidence.read(contract), as_if_alone=bool(evidence.expected or baseline)):
                comparison.add(batch)
                done += len(batch.samples)
                stage.update(batch.originals[0].name, done, evidence.count)
                del batch  # before the next one takes as much memory again
            report = comparison.report(notes)
        finally:
            runs.close()
        report.proof = Proof.REBUILT if built.is_rebuilt else Proof.CODE
        report.failures += [*known_failures, *_class_name_failures(static, source)]
        if baseline:
            report.baseline = against_baseline(baseline, evidence, weights_hash(built), cutoffs.score_thresh)
        judge(report, comparison, evidence, runs.reference.peaks)
        if any(each.artefact in (ONNX, ROUNDED) for each in report.failures):
            report.diagnosis = diagnose(source.model, runs, comparison.worst_batch, report)
        if evidence.expected:
            stage.update(evidence.expected.path.name)
            add_expected(report, evidence, comparison.recordings, runs.reference.detect, contract, cutoffs)
        if evidence.has_ground_truth or baseline:
            add_accuracy(report, evidence, comparison.recordings, contract, baseline)
        stage.result = f"{'passed' if report.passed else 'FAILED'}: {report.headline()}"
    return report


def _class_name_failures(static: StaticModel, source: Source) -> Iterator[Failure]:
    stored = read_contract(source.model)
    ours = static.contract.classes
    theirs = stored.classes if stored else []
    first = static.contract.first_label
    if theirs and are_named(ours) and are_named(theirs) and ours[first:] != theirs[first:]:
        yield Failure(
            FailureKind.CLASS_NAMES,
            f"The file names its classes {first_few(theirs[first:], 10)}, but the config "
            f"{first_few(ours[first:], 10)}. Whoever runs the file gets its names.",
        )


def _as_the_file_is(static: StaticModel, source: Source, notes: list[str]) -> StaticModel:
    """A graph is fed and judged in the form that it was exported in. The model stays the config's."""
    ours = static.contract
    theirs = read_contract(source.model)
    if theirs and form_of(theirs) != form_of(ours):
        notes.append(f"The file's input, precision ({theirs.precision}) and graph settings are used, not the config's.")
        static = assemble(static.description, form_of(theirs), ours.classes)
    wanted = [*static.contract.inputs, *static.contract.outputs]
    found = [*graph_inputs(source.model), *graph_outputs(source.model)]
    if {tensor.name for tensor in wanted} != {tensor.name for tensor in found}:
        raise InputError(
            f"The graph has the tensors {', '.join(map(str, found))}, but verify needs {', '.join(map(str, wanted))}. "
            "For other graphs, use `frcnn2trt inspect`."
        )
    if theirs and (theirs.resize, theirs.raw_pixels) != (ours.resize, ours.raw_pixels):
        # Whoever runs the file resizes as it says, so that is what has to be judged.
        feeding = {"resize": theirs.resize, "raw_pixels": theirs.raw_pixels}
        static = dataclasses.replace(static, contract=static.contract.model_copy(update=feeding))
    return static

"""A verification from end to end: run both sides, compare, judge, and record the verdict."""

import dataclasses
from collections.abc import Iterator

from frcnn2trt.artefact.onnx_file import graph_inputs, graph_outputs, read_contract
from frcnn2trt.artefact.source import Source
from frcnn2trt.artefact.verdict import StoredFailure, Verdict, read_verdict, write_verdict
from frcnn2trt.base.errors import Frcnn2TrtError, InputError, first_few
from frcnn2trt.base.progress import Progress
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.exporter.assemble import StaticModel, assemble, form_of
from frcnn2trt.exporter.pipeline import Prepared, prepare
from frcnn2trt.model.support import UserModel
from frcnn2trt.spec.classes import are_named
from frcnn2trt.spec.config import Config
from frcnn2trt.verify.accuracy import Accuracy
from frcnn2trt.verify.assumptions import SettingsCheck, check_settings
from frcnn2trt.verify.baseline import measure_baseline
from frcnn2trt.verify.comparison import Comparison
from frcnn2trt.verify.diagnose import diagnose
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.failures import Failure, FailureKind
from frcnn2trt.verify.report import BASELINE, Report
from frcnn2trt.verify.sides import ENGINE, ONNX, ROUNDED, open_sides
from frcnn2trt.verify.verdict import judge


def verify_prepared(
    prepared: Prepared, source: Source, evidence: Evidence, progress: Progress, baseline: Config | None = None
) -> Report:
    standard = None
    if baseline:
        evidence, standard = measure_baseline(prepare(baseline, progress), evidence, progress)
    # Against a baseline, other sizes are the point.
    own_images = evidence.images if isinstance(evidence.images, ImageFiles) and not baseline else None
    settings = check_settings(prepared, own_images, progress)
    report = verify_source(prepared.built.user, prepared.static, source, evidence, progress, standard, settings)
    record_verdict(report, source)
    return report


def verify_source(
    user: UserModel,
    static: StaticModel,
    source: Source,
    evidence: Evidence,
    progress: Progress,
    baseline: Accuracy | None = None,
    settings: SettingsCheck | None = None,
) -> Report:
    with progress.stage("Verify") as stage:
        notes = list(evidence.notes)
        sides = open_sides(user, _as_the_file_is(user, static, source, notes), source)
        try:
            comparison, done = Comparison(sides, evidence), 0
            for batch in sides.run(evidence.pictures(comparison.contract)):
                comparison.add(batch)
                done += len(batch.samples)
                stage.update(batch.originals[0].name, done, evidence.count)
                del batch  # before the next one takes as much memory again
            report = comparison.report(notes)
        finally:
            sides.close()
        report.accuracy = ({BASELINE: baseline} if baseline else {}) | report.accuracy
        report.failures += _class_name_failures(static, source)
        judge(report, comparison, evidence, sides.reference.peaks)
        if settings:
            report.failures += settings.failures
            report.notes += settings.notes
            report.caveats += settings.caveats
        about_accuracy = (FailureKind.MAP_DROP, FailureKind.MAP_LOW)
        if any(each.artefact in (ONNX, ROUNDED) and each.kind not in about_accuracy for each in report.failures):
            report.diagnosis = diagnose(source.model, sides, comparison.worst_batch, report.failures)
        verdict = "passed" if report.passed else "FAILED"
        stage.result = f"{verdict}: {report.images:,} images, {report.reference_detections:,} torchvision detections"
    return report


def record_verdict(report: Report, source: Source) -> None:
    if source.folder is None or source.artefacts is None:
        return
    manifest = source.artefacts.manifest
    # That no engine could run is no fault of the folder's.
    failures = [StoredFailure(**each.details()) for each in report.failures if each.kind != FailureKind.NO_ENGINE]
    engine = manifest.engine.sha256 if manifest.engine and ENGINE in report.artefacts else None
    if engine is None and (earlier := read_verdict(source.folder, manifest)):
        # A run on a machine that cannot load the engine does not clear it.
        engine = earlier.engine_sha256
        if standing := [each for each in earlier.failures if each.artefact == ENGINE]:
            failures += standing
            report.caveats.append(f"This engine failed an earlier verification, which stands. {standing[0].message}")
    verdict = Verdict(
        graph_sha256=manifest.graph.sha256,
        engine_sha256=engine,
        passed=not failures,
        images=report.images,
        failures=failures,
    )
    try:
        write_verdict(source.folder, verdict)
    except Frcnn2TrtError as error:  # a read-only folder can still be verified
        report.notes.append(f"The verdict is not recorded in the folder. {error}")


def _class_name_failures(static: StaticModel, source: Source) -> Iterator[Failure]:
    stored = read_contract(source.model)
    ours, theirs = static.contract.classes, stored.classes if stored else []
    if theirs and are_named(ours) and are_named(theirs) and ours[1:] != theirs[1:]:
        yield Failure(
            FailureKind.CLASS_NAMES,
            f"The file names its classes {first_few(theirs[1:], 10)}, but the config {first_few(ours[1:], 10)}. "
            "Whoever runs the file gets its names.",
        )


def _as_the_file_is(user: UserModel, static: StaticModel, source: Source, notes: list[str]) -> StaticModel:
    """A graph is fed and judged in the form that it was exported in. The model stays the config's."""
    ours, theirs = static.contract, read_contract(source.model)
    if theirs and form_of(theirs) != form_of(ours):
        notes.append(f"The file's input, precision ({theirs.precision}) and graph settings are used, not the config's.")
        static = assemble(user.core, form_of(theirs), ours.classes)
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

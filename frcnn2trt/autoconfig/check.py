"""Verifying a config: its conversion, and whether the config itself is the user's system.

The graph and the eager model share the config, so their agreement says nothing of it. The user's own predictions do.
Without those, the pictures can still contradict its anchors and its resize limits.
"""

from dataclasses import dataclass, field
from itertools import islice

from frcnn2trt.artefact.folder import Source
from frcnn2trt.autoconfig.fit import KEYS, Fit, Guess, changed_values
from frcnn2trt.autoconfig.search import Conclusion, looks_wrong, search_unlabelled
from frcnn2trt.base.progress import Progress
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.exporter.eager import to_tensor
from frcnn2trt.exporter.pipeline import Prepared, prepare
from frcnn2trt.judge.failures import Failure, FailureKind
from frcnn2trt.proof.accuracy import Baseline, folder_as_baseline
from frcnn2trt.proof.evidence import Evidence
from frcnn2trt.proof.record import record_verdict
from frcnn2trt.report.report import BASELINE, ONNX, Report
from frcnn2trt.spec.config import Config
from frcnn2trt.spec.config_file import inline_yaml, load_config
from frcnn2trt.verify.run import model_as_baseline, verify_source

SEARCH_IMAGES = 8
_QUICK_IMAGES = 4
_NO_VALUES = "Several anchor sizes fit alike, so set model.anchors and the resize limits to what you trained with"


@dataclass
class SettingsCheck:
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


def verify_prepared(
    prepared: Prepared, source: Source, evidence: Evidence, progress: Progress, baseline: Config | Source | None = None
) -> Report:
    """The whole of `verify CONFIG`. It records the verdict in the folder."""
    original = prepared.config.model.slimmed_from
    against_original = bool(original and original.is_file() and evidence.files and not baseline)
    if original and against_original:
        baseline = load_config(original)
    standard = run_baseline(baseline, evidence.files, progress) if baseline else None
    settings = SettingsCheck()
    if not evidence.expected:
        # Against a baseline, other sizes are the point.
        settings = check_settings(prepared, None if baseline else evidence.files, progress)
    report = verify_source(prepared.built, prepared.static, source, evidence, progress, standard, settings.failures)
    report.notes += settings.notes
    report.caveats += settings.caveats
    if original:
        report.slimming = _cost_of_slimming(report, original.name, against_original)
        unknown = f"This model was slimmed from {original.name}. What that cost is measured only with --images and it."
        report.caveats.append(report.slimming or unknown)
    record_verdict(report, source, evidence)
    return report


def run_baseline(baseline: Config | Source, images: ImageFiles | None, progress: Progress) -> Baseline:
    if isinstance(baseline, Source):
        return folder_as_baseline(baseline, images, progress)
    return model_as_baseline(prepare(baseline, progress), images, progress)


def _cost_of_slimming(report: Report, original: str, against_original: bool) -> str | None:
    if not report.baseline:
        return None
    ours = report.accuracy[ONNX].map
    theirs = report.accuracy[BASELINE].map
    other = "the original" if against_original else "the baseline"
    return f"This model was slimmed from {original}. Its mAP here is {ours:.3f}, and that of {other} is {theirs:.3f}."


def check_settings(prepared: Prepared, images: ImageFiles | None, progress: Progress) -> SettingsCheck:
    assumed, check = prepared.config.model.still_assumed, SettingsCheck()
    if images and prepared.built.user and prepared.config.model.weights != "random":
        fields, values = _contradicted(prepared, images, bool(assumed), progress)
        settings = ", ".join(f"model.{key}: {inline_yaml(value)}" for key, value in values.items())
        fix = f"Set {settings}" if values else _NO_VALUES
        if wrong := [key for name in fields for key in KEYS[name] if key in assumed]:
            message = f"These images contradict the assumed {' and '.join(wrong)}. {fix}."
            return SettingsCheck([Failure(FailureKind.ASSUMED_SETTING, message)])
        if fields:
            check.notes.append(f"Other settings fit these images clearly better, so check your training script. {fix}.")
    if assumed:
        check.caveats.append(f"Still assumed, and so not verified: {', '.join(assumed)}.")
    return check


def _contradicted(
    prepared: Prepared, images: ImageFiles, thorough: bool, progress: Progress
) -> tuple[list[str], dict[str, object]]:
    """The fields of the model's guess that the images contradict, and the values to set if they show those."""
    model, contract = prepared.built.model, prepared.static.contract
    tensors = [to_tensor(each.frame, contract) for each in images.spread(SEARCH_IMAGES).read(contract.pixels)]
    start = Guess.of(model)
    conclusion = Conclusion(start)
    with progress.stage("Check config") as stage:
        if looks_wrong(Fit(model, list(islice(tensors, _QUICK_IMAGES)), stage), start, thorough):
            conclusion = search_unlabelled(Fit(model, tensors, stage), start)
        better = conclusion.rival or conclusion.guess
        stage.result = f"the images {'do not contradict' if better == start else 'CONTRADICT'} its anchors and sizes"
    fields = [name for name in KEYS if getattr(better, name) != getattr(start, name)]
    return fields, changed_values(start, conclusion.guess, [], [])

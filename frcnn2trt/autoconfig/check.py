"""Verifying a config: its conversion, and whether the config itself is the user's system.

The graph and the eager model share the config, so their agreement says nothing of it. The user's own predictions do.
Without those, the images can still contradict its anchors and its resize limits.
"""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from frcnn2trt.artefact.folder import Source
from frcnn2trt.autoconfig.fit import KEYS, Fit, Guess, changed_values
from frcnn2trt.autoconfig.search import Conclusion, looks_wrong, search_unlabelled
from frcnn2trt.autoconfig.sensitivity import would_change_results
from frcnn2trt.autoconfig.solver.run import wrong_settings
from frcnn2trt.base.progress import Progress
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.exporter.eager import to_tensor
from frcnn2trt.exporter.pipeline import Prepared, prepare
from frcnn2trt.judge.failures import Failure, FailureKind
from frcnn2trt.reference.run import model_as_baseline, verify_source
from frcnn2trt.spec.config import Config
from frcnn2trt.spec.config_file import inline_yaml, load_config
from frcnn2trt.verify.accuracy import Baseline, folder_as_baseline
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.record import record_verdict
from frcnn2trt.verify.report import BASELINE, ONNX, Report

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
    if evidence.expected:
        settings = check_against_predictions(prepared, evidence, progress)
    else:
        # Against a baseline, other sizes are the point.
        settings = check_settings(prepared, None if baseline else evidence.files, progress)
    report = verify_source(prepared.built, prepared.static, source, evidence, progress, standard, settings.failures)
    report.notes += settings.notes
    report.caveats += settings.caveats
    if original:
        report.slimming = _cost_of_slimming(report, evidence, original.name, against_original)
        unknown = f"This model was slimmed from {original.name}. What that cost is measured only with --images and it."
        report.caveats.append(report.slimming or unknown)
    record_verdict(report, source, evidence)
    return report


def run_baseline(baseline: Config | Source, images: ImageFiles | None, progress: Progress) -> Baseline:
    if isinstance(baseline, Source):
        return folder_as_baseline(baseline, images, progress)
    return model_as_baseline(prepare(baseline, progress), images, progress)


def _cost_of_slimming(report: Report, evidence: Evidence, original: str, against_original: bool) -> str | None:
    if not report.baseline:
        return None
    ours = report.accuracy[ONNX]
    other = "the original" if against_original else "the baseline"
    if evidence.has_ground_truth:
        cost = f"Its mAP here is {ours.map:.3f}, and that of {other} is {report.accuracy[BASELINE].map:.3f}."
    else:
        cost = f"With {other}'s detections as labels, its mAP50 is {ours.map50:.3f}. --annotations shows the true cost."
    return f"This model was slimmed from {original}. {cost}"


def check_against_predictions(prepared: Prepared, evidence: Evidence, progress: Progress) -> SettingsCheck:
    """A size that is off by a pixel moves boxes as little as noise does. It shows in that the right size fits."""
    config = prepared.config.model
    with progress.stage("Check config") as stage:
        values = wrong_settings(prepared.built, config, prepared.static.contract, evidence, stage)
        stage.result = f"{'OTHER settings fit' if values else 'no nearby setting fits'} your predictions better"
    if not values:
        return SettingsCheck()
    fix = _as_settings(values)
    if (
        config.color or config.loader_normalize
    ) and "options.image_mean" in values:  # those change what the values mean
        fix = "another model.color, loader_normalize, or options.image_mean and image_std"
    message = (
        f"Your predictions fit {fix} far better than this config. `frcnn2trt init --expected` solves for all settings."
    )
    return SettingsCheck([Failure(FailureKind.EXPECTED, message)])


def _as_settings(values: dict[str, Any]) -> str:
    return ", ".join(f"model.{key}: {inline_yaml(value)}" for key, value in values.items())


def check_settings(prepared: Prepared, images: ImageFiles | None, progress: Progress) -> SettingsCheck:
    assumed = prepared.config.model.still_assumed
    check = SettingsCheck()
    if images and prepared.built.user and prepared.config.model.weights != "random":
        fields, values = _contradicted(prepared, images, bool(assumed), progress)
        fix = f"Set {_as_settings(values)}" if values else _NO_VALUES
        if wrong := [key for name in fields for key in KEYS[name] if key in assumed]:
            message = f"These images contradict the assumed {' and '.join(wrong)}. {fix}."
            return SettingsCheck([Failure(FailureKind.ASSUMED_SETTING, message)])
        if fields:
            check.notes.append(f"Other settings fit these images clearly better, so check your training script. {fix}.")
    if telling := would_change_results(prepared, assumed, images):
        check.caveats.append(f"Still assumed, and another value would change these results: {', '.join(telling)}.")
    return check


def _contradicted(
    prepared: Prepared, images: ImageFiles, thorough: bool, progress: Progress
) -> tuple[list[str], dict[str, object]]:
    """The fields of the model's guess that the images contradict, and the values to set if they show those."""
    model = prepared.built.model
    contract = prepared.static.contract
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

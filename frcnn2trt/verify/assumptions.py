"""Checking the config itself against the images. Both sides share it, so their agreement says nothing of it."""

from dataclasses import dataclass, field
from itertools import islice

from frcnn2trt.base.progress import Progress
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.exporter.eager import to_tensor
from frcnn2trt.exporter.pipeline import Prepared
from frcnn2trt.model.fit import Fit, Guess
from frcnn2trt.model.search import Conclusion, looks_wrong, search_unlabelled
from frcnn2trt.model.settings_found import KEYS, changed_values
from frcnn2trt.spec.config_file import inline_yaml
from frcnn2trt.verify.failures import Failure, FailureKind

SEARCH_IMAGES, _QUICK_IMAGES = 8, 4
_NO_VALUES = "Several anchor sizes fit alike, so set model.anchors and the resize limits to what you trained with"


@dataclass
class SettingsCheck:
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


def check_settings(prepared: Prepared, images: ImageFiles | None, progress: Progress) -> SettingsCheck:
    assumed, check = prepared.config.model.still_assumed, SettingsCheck()
    if images and prepared.config.model.weights != "random":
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

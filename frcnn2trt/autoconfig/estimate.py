"""Improving `init`'s draft with what the user's images show."""

from collections.abc import Sequence
from dataclasses import replace

from frcnn2trt.autoconfig.check import SEARCH_IMAGES
from frcnn2trt.autoconfig.draft import ASSUMED, ESTIMATED, MEASURED, READ, Draft
from frcnn2trt.autoconfig.fit import KEYS, Fit, Guess, changed_values
from frcnn2trt.autoconfig.search import Conclusion, search_labelled, search_unlabelled
from frcnn2trt.base.progress import Progress
from frcnn2trt.data.annotations import Annotations, labelled
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.exporter.eager import to_tensor
from frcnn2trt.judge.accuracy import Scorecard
from frcnn2trt.model.build import BuiltModel
from frcnn2trt.spec.contract import BACKGROUND, Contract

_LABELLED_IMAGES = 12
_SMALL_MOBILENET = {
    "architecture": "fasterrcnn_mobilenet_v3_large_320_fpn",
    "options.rpn_pre_nms_top_n_test": 150,
    "options.rpn_post_nms_top_n_test": 150,
}


def measure_settings(
    draft: Draft,
    built: BuiltModel,
    contract: Contract,
    images: ImageFiles,
    annotations: Annotations | None,
    progress: Progress,
) -> None:
    model = built.model
    start = replace(Guess.of(built.model), eps=draft.values.get("batch_norm_eps"))
    if annotations:
        images = labelled(images, annotations).images
    images = images.spread(_LABELLED_IMAGES if annotations else SEARCH_IMAGES)
    with progress.stage("Find settings") as stage:
        fit = Fit(model, [to_tensor(each.frame, contract) for each in images.read(contract.pixels)], stage)
        known: dict[Guess, float] = {}

        def score(guesses: Sequence[Guess]) -> list[float]:
            assert annotations is not None
            for guess, results in fit.detections([each for each in guesses if each not in known]).items():
                scorecard = Scorecard(annotations, contract)
                for name, image, found in zip(images.names, fit.images, results, strict=True):
                    scorecard.add(name, (image.shape[1], image.shape[2]), found)
                known[guess] = scorecard.accuracy().map
            return [known[guess] for guess in guesses]

        conclusion = search_labelled(fit, start, score) if annotations else search_unlabelled(fit, start)
        stage.result = f"on {len(fit.images)} images" + (
            f", with an mAP of {score([conclusion.guess])[0]:.3f}" if annotations else ""
        )
    if not conclusion.clear:
        progress.notice("The images settled nothing. Give some that show your objects, with --annotations if you can.")
    values = changed_values(start, conclusion.guess, model.transform.image_mean, model.transform.image_std)
    _write_down(draft, conclusion, values, progress)


def _write_down(draft: Draft, conclusion: Conclusion, values: dict[str, object], progress: Progress) -> None:
    if overruled := [
        key for key, value in values.items() if draft.origins.get(key) == READ and draft.values[key] != value
    ]:
        progress.notice(f"The images contradict the file's own {', '.join(overruled)}, so check those.")
    draft.set({key: value for key, value in values.items() if draft.values.get(key) != value}, ASSUMED)
    for name in conclusion.clear:
        for key in KEYS[name]:
            if draft.origins.get(key) == ASSUMED:
                # A model does about as well at any size near the one that it was trained at.
                draft.origins[key] = ESTIMATED if name == "limits" else MEASURED
    if "architecture" not in draft.values and "anchors.aspect_ratios" in values and "ratios" not in conclusion.clear:
        draft.origins["anchors.aspect_ratios"] = READ  # written only because the sizes need them
    if (
        draft.origins.get("architecture") == ASSUMED
        and "limits" in conclusion.clear
        and conclusion.guess.limits == (320, 640)
    ):
        draft.set(_SMALL_MOBILENET, ASSUMED)
        draft.origins["architecture"] = ESTIMATED


def name_classes(draft: Draft, annotations: Annotations) -> None:
    """A file with no names of its own takes the annotations', if they are as many, in the order of their ids."""
    categories = annotations.file.categories
    if "classes" not in draft.values and len(categories) + 1 == draft.class_count:
        ordered = sorted(categories, key=lambda each: (len(str(each.id)), str(each.id)))
        draft.set({"classes": [BACKGROUND, *(each.name for each in ordered)]}, ASSUMED)

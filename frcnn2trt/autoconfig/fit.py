"""How well a guess at the settings that weights do not record fits some images.

With the right ones the box head agrees with the RPN: it is sure of the best proposals, and hardly moves them.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.ops import box_iou

from frcnn2trt.base.progress import Stage
from frcnn2trt.model.torchvision.adjust import (
    get_option,
    keep_size,
    set_anchors,
    set_batch_norm_eps,
    set_options,
)
from frcnn2trt.model.torchvision.describe import describe_model, keeps_size
from frcnn2trt.spec.kinds.kind import Detections
from frcnn2trt.spec.model_config import Anchors
from frcnn2trt.static.layers import private_copy
from frcnn2trt.static.preprocess import blue_first
from frcnn2trt.static.wrapper import as_levels

_PROPOSALS = 60  # in each image
_BEST_PROPOSALS = 20  # by objectness
_SUREST_PROPOSALS = 5  # by the box head's score
_PROPOSALS_FOR_MAP = 300

Levels = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Guess:
    sizes: Levels
    ratios: Levels
    limits: tuple[int, int] | None  # min_size and max_size; None for no resizing
    normalisations: int = 1  # how often the model's mean and std are applied
    bgr: bool = False
    eps: float | None = None  # None leaves the model's own

    @staticmethod
    def of(model: FasterRCNN) -> "Guess":
        anchors = model.rpn.anchor_generator
        sizes, ratios = (
            tuple(tuple(map(float, level)) for level in each) for each in (anchors.sizes, anchors.aspect_ratios)
        )
        limits = None if keeps_size(model) else (get_option(model, "min_size"), get_option(model, "max_size"))
        return Guess(sizes, ratios, limits)

    def scaled(self, factor: float) -> "Guess":
        if factor == 1:
            return self
        return replace(self, sizes=tuple(tuple(round(size * factor, 1) for size in level) for level in self.sizes))


class Consistency(NamedTuple):
    """A figure from 0 to 1 for each image, from each proposal's probability times its IoU with its refined box."""

    mean: np.ndarray  # over the RPN's best proposals; wrong anchors lower it sharply
    shortfall: np.ndarray  # what the surest few fall short of 1; it rises at a wrong size, where `mean` may not


class StoredHead(nn.Module):
    """Stands in for the RPN's head, whose result does not depend on the anchors."""

    result: Any = None

    def forward(self, features: list[Tensor]) -> Any:
        return self.result


class Fit:
    """`images` are [C,H,W] tensors. Guesses that differ only in their anchors share one pass through the backbone."""

    def __init__(self, model: FasterRCNN, images: Sequence[Tensor], stage: Stage) -> None:
        self.images = images
        self.has_fixed_size = model.transform.fixed_size is not None
        self._stage = stage
        self._proposing = describe_model(model).proposals.level_names
        self._model = private_copy(model)
        self._head = self._model.rpn.head
        self._model.rpn.head = StoredHead()
        self._own_eps = {layer: layer.eps for layer in self._model.modules() if hasattr(layer, "eps")}
        heads = self._model.roi_heads
        heads.mask_roi_pool = heads.keypoint_roi_pool = None
        self._consistencies: dict[Guess, Consistency] = {}

    def consistency(self, guess: Guess) -> Consistency:
        return self.consistencies([guess])[0]

    def consistencies(self, guesses: Sequence[Guess]) -> list[Consistency]:
        new = [guess for guess in dict.fromkeys(guesses) if guess not in self._consistencies]
        for guess, values in self._run(new, _PROPOSALS, self._consistency).items():
            self._consistencies[guess] = Consistency(*np.array(values).T)
        return [self._consistencies[guess] for guess in guesses]

    def detections(self, guesses: Sequence[Guess]) -> dict[Guess, list[Detections]]:
        return self._run(list(dict.fromkeys(guesses)), _PROPOSALS_FOR_MAP, self._detections)

    @torch.no_grad()
    def _run(self, guesses: list[Guess], proposals: int, finish: Any) -> dict[Guess, list[Any]]:
        model = self._model
        results = {guess: list[Any]() for guess in guesses}
        set_options(model, {"rpn_pre_nms_top_n_test": max(proposals, 200), "rpn_post_nms_top_n_test": proposals})
        model.rpn.score_thresh = 0.0
        for inputs in dict.fromkeys(replace(guess, sizes=(), ratios=()) for guess in guesses):
            transform = self._transform(inputs)
            for done, image in enumerate(self.images):
                self._stage.update(
                    f"min_size {inputs.limits[0]}" if inputs.limits else "no resizing", done, len(self.images)
                )
                batch, _ = transform([self._loaded(image, inputs)])
                features = as_levels(model.backbone(batch.tensors))
                model.rpn.head.result = self._head([features[name] for name in self._proposing(list(features))])
                for guess in (each for each in guesses if replace(each, sizes=(), ratios=()) == inputs):
                    set_anchors(model, Anchors.model_validate({"sizes": guess.sizes, "aspect_ratios": guess.ratios}))
                    results[guess].append(finish(image, batch, features, model.rpn(batch, features)[0]))
        return results

    def _transform(self, guess: Guess) -> Any:
        """Also gives the model that guess's eps, and lets its pooler infer its scales again."""
        for layer, eps in self._own_eps.items():
            layer.eps = eps
        if guess.eps is not None:
            set_batch_norm_eps(self._model, guess.eps)
        self._model.roi_heads.box_roi_pool.scales = None
        transform = copy.copy(self._model.transform)
        if guess.limits is None:
            transform.resize = keep_size
        else:
            vars(transform).pop("resize", None)
            transform.min_size = guess.limits[:1]
            transform.max_size = guess.limits[1]
        if not guess.normalisations:
            transform.image_mean = [0.0]
            transform.image_std = [1.0]
        return transform

    def _loaded(self, image: Tensor, guess: Guess) -> Tensor:
        image = blue_first(image[None])[0] if guess.bgr else image
        return self._model.transform.normalize(image) if guess.normalisations == 2 else image

    def _consistency(self, image: Tensor, batch: Any, features: Any, proposals: list[Tensor]) -> tuple[float, float]:
        heads = self._model.roi_heads
        (boxes,) = proposals
        if not len(boxes):
            return 0.0, 1.0
        logits, deltas = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, proposals, batch.image_sizes)))
        refined = heads.box_coder.decode(deltas, proposals)[torch.arange(len(boxes)), logits[:, 1:].argmax(dim=1) + 1]
        scores = (logits.softmax(dim=1) * box_iou(boxes, refined).diagonal()[:, None])[:, 1:].nan_to_num(0)
        surest = scores.amax(dim=1).sort(descending=True).values[:_SUREST_PROPOSALS]
        return float(scores[:_BEST_PROPOSALS].sum(dim=1).mean()), 1 - float(surest.mean())

    def _detections(self, image: Tensor, batch: Any, features: Any, proposals: list[Tensor]) -> Detections:
        found, _ = self._model.roi_heads(features, proposals, batch.image_sizes)
        (found,) = self._model.transform.postprocess(found, batch.image_sizes, [image.shape[1:]])
        return {key: values.numpy() for key, values in found.items()}


# The keys that each field of a guess speaks for.
KEYS = {
    "sizes": ("anchors.sizes",),
    "ratios": ("anchors.aspect_ratios",),
    "limits": ("options.min_size", "resize"),  # no image shows max_size unless it binds
    "normalisations": ("options.image_mean", "options.image_std", "loader_normalize"),
    "bgr": ("color",),
    "eps": ("batch_norm_eps",),
}


def changed_values(start: Guess, guess: Guess, mean: list[float], std: list[float]) -> dict[str, Any]:
    """What to set so that a model which is `start`, and has this mean and std, becomes `guess`."""
    values: dict[str, Any] = {}
    if guess.sizes != start.sizes or guess.ratios != start.ratios:
        values |= anchor_values(guess)
    if guess.limits != start.limits:
        values |= {"resize": bool(guess.limits)} if None in (guess.limits, start.limits) else {}
        values |= dict(zip(("options.min_size", "options.max_size"), guess.limits or (), strict=False))
    if guess.normalisations == 0:
        values |= {"options.image_mean": [0.0], "options.image_std": [1.0]}
    elif guess.normalisations == 2:
        values["loader_normalize"] = {"mean": mean, "std": std}
    if guess.bgr:
        values["color"] = "bgr"
    return values | ({"batch_norm_eps": guess.eps} if guess.eps != start.eps else {})


def anchor_values(guess: Guess) -> dict[str, Any]:
    ratios = [list(level) for level in guess.ratios]
    return {
        "anchors.sizes": [[int(size) if size == int(size) else size for size in level] for level in guess.sizes],
        "anchors.aspect_ratios": ratios[0] if len(set(guess.ratios)) == 1 else ratios,
    }

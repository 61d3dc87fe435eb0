"""The settings that weights do not record and that move boxes, as one value that a search can vary."""

from dataclasses import dataclass, replace
from typing import Any

from torchvision.models.detection.anchor_utils import AnchorGenerator

from frcnn2trt.autoconfig.fit import Guess, Levels, anchor_values
from frcnn2trt.model.build import BuiltModel
from frcnn2trt.spec.sizes import Resize
from frcnn2trt.static.description import Description, Preprocessing

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Inputs:
    """All that the backbone's result depends on. `mean` and `std` have a value for each channel, in RGB order."""

    resize: Resize
    mean: tuple[float, ...]
    std: tuple[float, ...]
    blue_first: bool
    batch_norm_eps: float | None = None  # None leaves the model's own


@dataclass(frozen=True)
class Settings:
    inputs: Inputs
    anchor_sizes: Levels  # empty where a framework's own config gives the anchors
    aspect_ratios: Levels
    pooled: tuple[str, ...]  # the names of the feature maps that RoIAlign reads
    sampling_ratio: int
    rpn_nms_thresh: float

    @staticmethod
    def of(built: BuiltModel, channels: int, level_names: list[str]) -> "Settings":
        pixels = built.description.preprocessing
        pooler = built.description.boxes.pooler
        anchors = Guess.of(built.model) if built.user else Guess((), (), None)
        mean = per_channel(pixels.mean, channels)
        std = per_channel(pixels.std, channels)
        return Settings(
            Inputs(pixels.resize, mean, std, pixels.blue_first),
            anchors.sizes,
            anchors.ratios,
            tuple(name for name in level_names if name in pooler.featmap_names),
            pooler.sampling_ratio,
            built.description.proposals.nms_thresh,
        )

    def with_inputs(self, **changes: Any) -> "Settings":
        return replace(self, inputs=replace(self.inputs, **changes))

    def with_limits(self, min_size: int, max_size: int) -> "Settings":
        limits = {"min_size": min_size, "max_size": max_size, "keeps_size": False, "fixed_size": None}
        return self.with_inputs(resize=self.inputs.resize.model_copy(update=limits))

    def with_anchors_scaled(self, factor: float) -> "Settings":
        return replace(self, anchor_sizes=Guess(self.anchor_sizes, (), None).scaled(factor).sizes)

    def applied_to(self, model: Description) -> Description:
        """Batch norm's eps is not in a description, so the caller sets it on the layers."""
        inputs = self.inputs
        proposals = replace(model.proposals, nms_thresh=self.rpn_nms_thresh)
        if self.anchor_sizes:
            cells = AnchorGenerator(self.anchor_sizes, self.aspect_ratios).cell_anchors
            proposals = replace(proposals, cell_anchors=[each.tolist() for each in cells])
        pooler = replace(model.boxes.pooler, sampling_ratio=self.sampling_ratio)
        if self.anchor_sizes:  # torchvision infers the scales of whichever maps it pools
            pooler = replace(pooler, featmap_names=list(self.pooled), scales=None)
        return replace(
            model,
            preprocessing=Preprocessing(list(inputs.mean), list(inputs.std), inputs.resize, inputs.blue_first),
            proposals=proposals,
            boxes=replace(model.boxes, pooler=pooler),
        )

    def config_values(self, start: "Settings", level_names: list[str]) -> dict[str, Any]:
        """The keys under `model` that turn a model with the settings `start` into one with these."""
        values = _resize_values(start.inputs.resize, self.inputs.resize) | _pixel_values(start.inputs, self.inputs)
        if (self.anchor_sizes, self.aspect_ratios) != (start.anchor_sizes, start.aspect_ratios):
            values |= anchor_values(Guess(self.anchor_sizes, self.aspect_ratios, None))
        if self.pooled != start.pooled:
            values["pooled_levels"] = [level_names.index(name) for name in self.pooled]
        if self.sampling_ratio != start.sampling_ratio:
            values["pooler.sampling_ratio"] = self.sampling_ratio
        if self.rpn_nms_thresh != start.rpn_nms_thresh:
            values["options.rpn_nms_thresh"] = self.rpn_nms_thresh
        if self.inputs.batch_norm_eps != start.inputs.batch_norm_eps:
            values["batch_norm_eps"] = self.inputs.batch_norm_eps
        return values


def per_channel(values: list[float] | tuple[float, ...], channels: int) -> tuple[float, ...]:
    return tuple(values) * channels if len(values) == 1 else tuple(values)


def normalised_twice(mean: tuple[float, ...], std: tuple[float, ...]) -> dict[str, tuple[float, ...]]:
    """The one normalisation that equals this one done twice, as by a data loader and then by the model."""
    return {
        "mean": tuple(each + each * spread for each, spread in zip(mean, std, strict=True)),
        "std": tuple(spread * spread for spread in std),
    }


def _resize_values(start: Resize, resize: Resize) -> dict[str, Any]:
    if resize == start:
        return {}
    if resize.keeps_size:
        return {"resize": False}
    values: dict[str, Any] = {"resize": True} if start.keeps_size else {}
    if resize.fixed_size:
        return values | {"options.fixed_size": list(resize.fixed_size[::-1])}
    return values | {"options.min_size": resize.min_size, "options.max_size": resize.max_size}


def _pixel_values(start: Inputs, inputs: Inputs) -> dict[str, Any]:
    if (inputs.mean, inputs.std, inputs.blue_first) == (start.mean, start.std, start.blue_first):
        return {}
    mean = list(inputs.mean)
    std = list(inputs.std)
    values: dict[str, Any] = {}
    if inputs.blue_first != start.blue_first:  # the config lists them in the order of training
        values["color"] = "bgr"
        mean[:3] = mean[2::-1]
        std[:3] = std[2::-1]
    if {"mean": tuple(mean), "std": tuple(std)} == normalised_twice(IMAGENET_MEAN, IMAGENET_STD):
        mean = list(IMAGENET_MEAN)
        std = list(IMAGENET_STD)
        values["loader_normalize"] = {"mean": mean, "std": std}
    return values | {"options.image_mean": mean, "options.image_std": std}

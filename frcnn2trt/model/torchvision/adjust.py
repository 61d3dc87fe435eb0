"""Settings that apply to a model once it is built, wherever it came from."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FrozenBatchNorm2d

from frcnn2trt.base.errors import InputError
from frcnn2trt.model.options import checked_levels
from frcnn2trt.model.torchvision.describe import LevelFilter
from frcnn2trt.spec.config import Anchors, ModelConfig
from frcnn2trt.static.preprocess import blue_first

_ATTRIBUTES = {
    "rpn_nms_thresh": ("rpn", "nms_thresh"),
    "rpn_score_thresh": ("rpn", "score_thresh"),
    "box_score_thresh": ("roi_heads", "score_thresh"),
    "box_nms_thresh": ("roi_heads", "nms_thresh"),
    "box_detections_per_img": ("roi_heads", "detections_per_img"),
    **{name: ("transform", name) for name in ("max_size", "fixed_size", "size_divisible", "image_mean", "image_std")},
}
_COUNTS = {"rpn_pre_nms_top_n_test": "_pre_nms_top_n", "rpn_post_nms_top_n_test": "_post_nms_top_n"}


def set_options(model: FasterRCNN, options: dict[str, Any]) -> None:
    """Those of torchvision's keywords that need no new layers. Others are passed over."""
    for name, value in options.items():
        if name in _ATTRIBUTES:
            part, attribute = _ATTRIBUTES[name]
            setattr(getattr(model, part), attribute, value)
        elif name in _COUNTS:
            getattr(model.rpn, _COUNTS[name])["testing"] = value
        elif name == "min_size":
            model.transform.min_size = tuple(value) if isinstance(value, list | tuple) else (value,)


def get_option(model: FasterRCNN, name: str) -> Any:
    if name in _COUNTS:
        return getattr(model.rpn, _COUNTS[name])["testing"]
    if name == "min_size":
        return model.transform.min_size[-1]
    part, attribute = _ATTRIBUTES[name]
    return getattr(getattr(model, part), attribute)


def set_anchors(model: FasterRCNN, anchors: Anchors) -> None:
    sizes, ratios = (tuple(map(tuple, each)) for each in (anchors.sizes, anchors.ratios_by_level))
    model.rpn.anchor_generator = AnchorGenerator(sizes, ratios)


def set_batch_norm_eps(model: FasterRCNN, eps: float) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d | FrozenBatchNorm2d):
            layer.eps = eps


def adjust(model: FasterRCNN, config: ModelConfig) -> None:
    if config.anchors:
        set_anchors(model, config.anchors)
    if config.batch_norm_eps is not None:
        set_batch_norm_eps(model, config.batch_norm_eps)
    if config.proposal_levels:
        keep_proposal_levels(model, config.proposal_levels)
    _set_preprocessing(model, config)


def _set_preprocessing(model: FasterRCNN, config: ModelConfig) -> None:
    """Afterwards the model takes RGB in 0..1, whatever its data loader did."""
    transform = model.transform
    if config.resize is False:
        transform.resize = keep_size
    if loader := config.loader_normalize:
        values = [torch.tensor(each, dtype=torch.float64) for each in (loader.mean, loader.std)]
        values += [torch.tensor(each, dtype=torch.float64) for each in (transform.image_mean, transform.image_std)]
        if len({len(each) for each in values} - {1}) > 1:
            raise InputError("model.loader_normalize needs one value for all channels, or as many as image_mean has.")
        first_mean, first_std, mean, std = values
        # Two normalisations in a row are one.
        transform.image_mean, transform.image_std = (first_mean + mean * first_std).tolist(), (first_std * std).tolist()
    if config.color == "bgr":
        transform.image_mean, transform.image_std = map(_swapped, (transform.image_mean, transform.image_std))
        model.backbone.register_forward_pre_hook(_feed_blue_first)


def keep_size(image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
    return image, target


def _swapped(values: list[float]) -> list[float]:
    return [*values[2::-1], *values[3:]]


def _feed_blue_first(backbone: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return blue_first(inputs[0])


def keep_proposal_levels(model: FasterRCNN, levels: list[int]) -> None:
    """This changes the model itself, so the reference follows it."""
    anchors = model.rpn.anchor_generator
    levels = checked_levels(levels, len(anchors.sizes))
    sizes, ratios = (tuple(each[level] for level in levels) for each in (anchors.sizes, anchors.aspect_ratios))
    model.rpn.anchor_generator = AnchorGenerator(sizes, ratios)
    model.rpn.anchor_generator.cell_anchors = [anchors.cell_anchors[level] for level in levels]
    model.rpn.register_forward_pre_hook(LevelFilter(levels))

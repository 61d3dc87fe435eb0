"""Letting only some feature levels propose boxes. This changes the model itself, so the reference follows it."""

from collections.abc import Sequence
from typing import Any

from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

from frcnn2trt.base.errors import InputError


class LevelFilter:
    """A forward pre-hook for the RPN."""

    def __init__(self, levels: list[int]) -> None:
        self.levels = levels

    def __call__(self, rpn: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        images, features, *rest = arguments
        names = list(features)
        return images, {names[level]: features[names[level]] for level in self.levels}, *rest


def keep_proposal_levels(model: FasterRCNN, levels: list[int]) -> None:
    anchors, levels = model.rpn.anchor_generator, sorted(set(levels))
    if levels[-1] >= len(anchors.sizes):
        raise InputError(f"model.proposal_levels has {levels[-1]}, but the model's are 0 to {len(anchors.sizes) - 1}.")
    model.rpn.anchor_generator = anchors_of_levels(anchors, levels)
    model.rpn.register_forward_pre_hook(LevelFilter(levels))


def anchors_of_levels(anchors: AnchorGenerator, levels: Sequence[int]) -> AnchorGenerator:
    fewer = AnchorGenerator(
        *(tuple(each[level] for level in levels) for each in (anchors.sizes, anchors.aspect_ratios))
    )
    fewer.cell_anchors = [anchors.cell_anchors[level] for level in levels]
    return fewer


def proposing(model: FasterRCNN, level_names: list[str]) -> list[str]:
    """The names of the levels that propose."""
    chosen = [hook.levels for hook in model.rpn._forward_pre_hooks.values() if isinstance(hook, LevelFilter)]
    return [level_names[level] for level in chosen[0]] if chosen else level_names

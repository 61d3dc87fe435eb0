"""Naming the detectors that are not torchvision's Faster R-CNN, by their weights' keys."""

import re
from collections.abc import Iterable

_ONE_STAGE = "It is a one-stage detector, which frcnn2trt does not convert."
_OTHER_FRAMEWORK = "Its layers and box arithmetic are not torchvision's. {} has its own way to TensorRT."
# The first that matches wins.
_KINDS = (
    (r"head\.regression_head\.bbox_ctrness\.", "torchvision's FCOS", _ONE_STAGE),
    (r"head\.classification_head\.module_list\.", "torchvision's SSD or SSDlite", _ONE_STAGE),
    (r"head\.classification_head\.cls_logits\.", "torchvision's RetinaNet", _ONE_STAGE),
    (r"proposal_generator\.|backbone\.bottom_up\.", "a detectron2 model", _OTHER_FRAMEWORK.format("detectron2")),
    (
        r"rpn_head\.rpn_conv\.|neck\.lateral_convs\.|bbox_head\.",
        "an MMDetection model",
        _OTHER_FRAMEWORK.format("MMDeploy"),
    ),
)


def foreign_kind(keys: Iterable[str]) -> str | None:
    """What it is, and why it does not convert."""
    listing = "\n".join(keys)
    matching = (f"{name}. {why}" for pattern, name, why in _KINDS if re.search(rf"(^|\.)({pattern})", listing, re.M))
    return next(matching, None)

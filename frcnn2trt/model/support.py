"""Refusing models whose behaviour the static graph would not reproduce."""

from collections.abc import Iterable
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign

from frcnn2trt.errors import UnsupportedModelError

# Each part that the static graph replaces, its class, and the methods of it that run at inference.
_REPLACED = (
    ("model", GeneralizedRCNN, ("forward", "eager_outputs")),
    ("model.transform", GeneralizedRCNNTransform, ("forward", "normalize", "resize", "batch_images", "postprocess")),
    ("model.rpn", RegionProposalNetwork, ("forward", "filter_proposals", "pre_nms_top_n", "post_nms_top_n")),
    ("model.rpn", RegionProposalNetwork, ("_get_top_n_idx",)),
    ("model.rpn.anchor_generator", AnchorGenerator, ("forward", "grid_anchors", "set_cell_anchors")),
    ("model.rpn.box_coder", BoxCoder, ("decode", "decode_single")),
    ("model.roi_heads", RoIHeads, ("forward", "postprocess_detections")),
    ("model.roi_heads.box_roi_pool", MultiScaleRoIAlign, ("forward",)),
    ("model.roi_heads.box_coder", BoxCoder, ("decode", "decode_single")),
)


def supported_model(model: Any) -> FasterRCNN:
    """The Faster R-CNN itself, out of any DataParallel or torch.compile wrapper."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    if not isinstance(model, GeneralizedRCNN):
        raise UnsupportedModelError(
            f"Expected a torchvision FasterRCNN, got {type(model).__name__}. If it wraps one, pass the one inside."
        )
    refuse_other_tasks(model.state_dict(), "The model")
    for path, base, methods in _REPLACED:
        part = attrgetter(path)(SimpleNamespace(model=model))
        if change := _departure(part, base, methods):
            raise UnsupportedModelError(
                f"{path} ({type(part).__name__}) {change}. frcnn2trt replaces that stage with a static form of "
                f"torchvision's {base.__name__}, so the engine would leave your code out. Convert a model with the "
                "stock stage, and run your step before or after the engine. Custom backbones and heads are fine."
            )
    return model


def refuse_other_tasks(keys: Iterable[str], subject: str) -> None:
    keys = list(keys)
    for task in ("mask", "keypoint"):
        if any(key.startswith(f"roi_heads.{task}_") for key in keys):
            raise UnsupportedModelError(
                f"{subject} is a {task.title()} R-CNN. frcnn2trt converts boxes only, so its {task}s would be lost. "
                f"If boxes are all you need, drop the keys that start with roi_heads.{task}_ from its state dict, "
                "and convert what is left as a Faster R-CNN."
            )


def _departure(part: Any, base: type, methods: tuple[str, ...]) -> str | None:
    if not isinstance(part, base):
        return f"is not a {base.__name__}"
    for method in methods:
        if getattr(getattr(part, method), "__func__", None) is not getattr(base, method):
            return f"overrides {method}()"
    if isinstance(part, nn.Module) and (part._forward_hooks or part._forward_pre_hooks):
        return "has a forward hook"
    return None

"""Mask and keypoint heads of torchvision's form, on any architecture."""

import re
from typing import Any

from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

from frcnn2trt.spec.config import ModelConfig


def add_heads(model: FasterRCNN, config: ModelConfig) -> None:
    heads, channels = model.roi_heads, model.backbone.out_channels
    levels, classes = heads.box_roi_pool.featmap_names, heads.box_predictor.cls_score.out_features
    if masks := config.mask_head:
        heads.mask_roi_pool = MultiScaleRoIAlign(levels, masks.pool_size, 2)
        heads.mask_head = MaskRCNNHeads(channels, masks.layers, 1, nn.BatchNorm2d if masks.batch_norm else None)
        heads.mask_predictor = MaskRCNNPredictor(masks.layers[-1], masks.hidden, classes)
    if keypoints := config.keypoint_head:
        heads.keypoint_roi_pool = MultiScaleRoIAlign(levels, keypoints.pool_size, 2)
        heads.keypoint_head = KeypointRCNNHeads(channels, keypoints.layers)
        heads.keypoint_predictor = KeypointRCNNPredictor(keypoints.layers[-1], keypoints.count)


def read_heads(state: dict[str, Tensor]) -> dict[str, Any]:
    """The config keys of the heads that these weights have."""
    found: dict[str, Any] = {}
    if any(key.startswith("roi_heads.mask_") for key in state):
        found["mask_head"] = {
            "layers": _widths(state, r"roi_heads\.mask_head\.(\d+)\.0\.weight"),
            "hidden": state["roi_heads.mask_predictor.conv5_mask.weight"].shape[1],
            "batch_norm": "roi_heads.mask_head.0.1.weight" in state,
        }
    if any(key.startswith("roi_heads.keypoint_") for key in state):
        found["keypoint_head"] = {
            "layers": _widths(state, r"roi_heads\.keypoint_head\.(\d+)\.weight"),
            "count": state["roi_heads.keypoint_predictor.kps_score_lowres.weight"].shape[1],
        }
    return found


def _widths(state: dict[str, Tensor], pattern: str) -> list[int]:
    by_place = {int(match[1]): len(value) for key, value in state.items() if (match := re.fullmatch(pattern, key))}
    return [by_place[place] for place in sorted(by_place)]

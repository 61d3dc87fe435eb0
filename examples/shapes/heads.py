"""The example detector with a mask head and a keypoint head, in plain torchvision."""

from typing import Any

from model import CHANNELS
from model import build as build_detector
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign


def build(**options: Any) -> FasterRCNN:
    """Options go to torchvision's FasterRCNN."""
    model = build_detector(**options)
    heads = model.roi_heads
    heads.mask_roi_pool = MultiScaleRoIAlign(["0", "1"], 14, 2, canonical_scale=48)
    heads.mask_head = MaskRCNNHeads(CHANNELS, (24, 24), dilation=1)
    heads.mask_predictor = MaskRCNNPredictor(24, 16, num_classes=4)
    heads.keypoint_roi_pool = MultiScaleRoIAlign(["0", "1"], 14, 2, canonical_scale=48)
    heads.keypoint_head = KeypointRCNNHeads(CHANNELS, (24, 24, 24))
    heads.keypoint_predictor = KeypointRCNNPredictor(24, num_keypoints=3)
    return model

"""A small Faster R-CNN in plain torchvision. It finds circles, squares and triangles."""

from collections import OrderedDict
from typing import Any

from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

CHANNELS = 32


def halving_block(inputs: int, outputs: int) -> BasicBlock:
    shortcut = Conv2dNormActivation(inputs, outputs, kernel_size=1, stride=2, activation_layer=None)
    return BasicBlock(inputs, outputs, stride=2, downsample=shortcut)


def build(channels: int = 3, **options: Any) -> FasterRCNN:
    """Options go to torchvision's FasterRCNN."""
    body = nn.Sequential(
        OrderedDict(
            stem=nn.Sequential(Conv2dNormActivation(channels, 12, stride=2), Conv2dNormActivation(12, 24, stride=2)),
            stride8=halving_block(24, 40),
            stride16=nn.Sequential(halving_block(40, 56), BasicBlock(56, 56)),
        )
    )
    defaults = {
        "min_size": 160,
        "max_size": 256,
        "rpn_anchor_generator": AnchorGenerator(((24,), (48,), (96,)), ((0.5, 1.0, 2.0),) * 3),
        "rpn_pre_nms_top_n_test": 200,
        "rpn_post_nms_top_n_test": 100,
        "box_roi_pool": MultiScaleRoIAlign(["0", "1"], 7, 2, canonical_scale=48),
        "box_head": TwoMLPHead(CHANNELS * 7 * 7, 128),
        "box_predictor": FastRCNNPredictor(128, 4),
        "box_detections_per_img": 30,
    }
    backbone = BackboneWithFPN(body, {"stride8": "0", "stride16": "1"}, [40, 56], CHANNELS)
    return FasterRCNN(backbone, **(defaults | options))

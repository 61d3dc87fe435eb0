"""Other frameworks' layers, rebuilt from torchvision's classes and under torchvision's names."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import nn
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import Conv2dNormActivation

from frcnn2trt.spec.sizes import Resize
from frcnn2trt.static.description import Description, PoolerSettings, Preprocessing, RoiHead

Norm = Callable[[int], nn.Module] | None  # makes the layer for so many channels

BLOCKS_BY_DEPTH = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
STAGES = 4
MAX_LOG_SCALE = math.log(1000 / 16)
POOLED_LEVEL = "pool"  # torchvision's name for the level that is subsampled from the coarsest


@dataclass(frozen=True)
class ResNet:
    """Lists have an entry for each of the four stages."""

    depth: int
    stem_channels: int
    out_channels: list[int]
    bottleneck_channels: list[int]  # unused below a depth of 50
    groups: int
    stride_in_1x1: bool
    norm: Norm


def fpn_backbone(resnet: ResNet, first_stage: int, channels: int, norm: Norm) -> BackboneWithFPN:
    """An FPN on the stages from `first_stage`, counted from 0. Its levels are named as `level_names` says."""
    returned = {f"layer{stage + 1}": str(stage - first_stage) for stage in range(first_stage, STAGES)}
    return BackboneWithFPN(_body(resnet), returned, resnet.out_channels[first_stage:], channels, norm_layer=norm)


def level_names(first_stage: int) -> dict[int, str]:
    """The name of each level of `fpn_backbone`, by its stride."""
    names = [*map(str, range(STAGES - first_stage)), POOLED_LEVEL]
    return {4 * 2 ** (first_stage + index): name for index, name in enumerate(names)}


def _body(resnet: ResNet) -> nn.Sequential:
    norm = resnet.norm or nn.Identity
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, resnet.stem_channels, 7, stride=2, padding=3, bias=False),
        bn1=norm(resnet.stem_channels),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, stride=2, padding=1),
    )
    inputs = resnet.stem_channels
    for stage, count in enumerate(BLOCKS_BY_DEPTH[resnet.depth]):
        first = _block(resnet, stage, inputs, stride=2 if stage else 1)
        inputs = resnet.out_channels[stage]
        others = [_block(resnet, stage, inputs, stride=1) for _ in range(count - 1)]
        layers[f"layer{stage + 1}"] = nn.Sequential(first, *others)
    return nn.Sequential(layers)


def _block(resnet: ResNet, stage: int, inputs: int, stride: int) -> nn.Module:
    norm = resnet.norm or nn.Identity
    outputs = resnet.out_channels[stage]
    shortcut = None
    if inputs != outputs:
        shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs))
    if resnet.depth < 50:
        return BasicBlock(inputs, outputs, stride, shortcut, norm_layer=norm)
    # torchvision ties a bottleneck's widths together and fixes where it strides, so its layers are replaced.
    block = Bottleneck(1, 1, stride, shortcut)
    width = resnet.bottleneck_channels[stage]
    first_stride, second_stride = (stride, 1) if resnet.stride_in_1x1 else (1, stride)
    block.conv1 = nn.Conv2d(inputs, width, 1, first_stride, bias=False)
    block.bn1 = norm(width)
    block.conv2 = nn.Conv2d(width, width, 3, second_stride, padding=1, groups=resnet.groups, bias=False)
    block.bn2 = norm(width)
    block.conv3 = nn.Conv2d(width, outputs, 1, bias=False)
    block.bn3 = norm(outputs)
    return block


def rpn_head(channels: int, widths: Sequence[int], anchors_per_cell: int) -> RPNHead:
    head = RPNHead(widths[-1], anchors_per_cell)
    convolutions = [Conv2dNormActivation(*pair, norm_layer=None) for pair in pairwise([channels, *widths])]
    head.conv = nn.Sequential(*convolutions)
    return head


def box_head(
    pooler: PoolerSettings,
    channels: int,
    conv_widths: list[int],
    fc_widths: list[int],
    norm: Norm,
    classes: int,
    class_agnostic: bool,
) -> RoiHead:
    """`classes` does not count the background, which has a logit and no deltas."""
    cells = math.prod(pooler.output_size)
    if not conv_widths and len(fc_widths) == 2:
        head = TwoMLPHead(channels * cells, fc_widths[0])
    else:
        head = FastRCNNConvFCHead((channels, *pooler.output_size), conv_widths, fc_widths, norm)
    features = fc_widths[-1] if fc_widths else conv_widths[-1] * cells
    predictor = FastRCNNPredictor(features, classes + 1)
    predictor.bbox_pred = nn.Linear(features, 4 if class_agnostic else 4 * classes)
    return RoiHead(pooler, head, predictor)


def label_count(description: Description) -> int:
    """Of a model with such a box head."""
    return len(description.boxes.predictor.get_parameter("cls_score.bias")) - 1


def mask_head(pooler: PoolerSettings, channels: int, convolutions: int, width: int, norm: Norm, maps: int) -> RoiHead:
    head = MaskRCNNHeads(channels, [width] * convolutions, 1, norm)
    return RoiHead(pooler, head, MaskRCNNPredictor(width if convolutions else channels, width, maps))


def keypoint_head(pooler: PoolerSettings, channels: int, widths: list[int], keypoints: int) -> RoiHead:
    return RoiHead(pooler, KeypointRCNNHeads(channels, widths), KeypointRCNNPredictor(widths[-1], keypoints))


def preprocessing(mean: Sequence[float], std: Sequence[float], resize: Resize, blue_first: bool) -> Preprocessing:
    """From statistics of 0..255 in the backbone's order of channels."""
    order = slice(None, None, -1 if blue_first else 1)
    return Preprocessing([each / 255 for each in mean[order]], [each / 255 for each in std[order]], resize, blue_first)


def just_above(side: float) -> float:
    """Both frameworks keep a proposal whose sides are over a limit, where torchvision keeps one that is at it."""
    return max(float(np.nextafter(np.float32(side), np.float32(np.inf))), 1e-30) if side >= 0 else 0.0

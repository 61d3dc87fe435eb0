"""One block of each family of classifiers, as a tiny backbone of 16 channels at a stride of 8."""

from collections import OrderedDict
from functools import partial

import torch
from timm import layers
from timm import models as zoo
from timm.models import _efficientnet_blocks as mobile
from torch import nn
from torchvision import models
from torchvision.models import convnext, densenet, efficientnet, mnasnet, mobilenetv2, mobilenetv3, regnet, resnet
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.googlenet import Inception
from torchvision.models.inception import InceptionA
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign, Permute

WIDTH = 16


class OnTokens(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, maps):
        return self.block(maps.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(maps.shape)


def channels_last(*blocks):
    return nn.Sequential(Permute([0, 2, 3, 1]), *blocks, Permute([0, 3, 1, 2]))


def narrowed(block, channels):
    return nn.Sequential(block, nn.Conv2d(channels, WIDTH, 1))


def torchvision_blocks():
    norm, swin, maxvit = nn.BatchNorm2d, models.swin_transformer, models.maxvit
    return {
        "alexnet": nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 1, 1)),
        "vgg": nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), norm(WIDTH), nn.ReLU()),
        "squeezenet": models.squeezenet.Fire(WIDTH, 4, 8, 8),
        "resnet": resnet.Bottleneck(WIDTH, 4),
        "resnext": resnet.Bottleneck(WIDTH, 4, groups=2, base_width=64),
        "densenet": narrowed(densenet._DenseBlock(2, WIDTH, 2, 4, 0.0), 24),
        "googlenet": Inception(WIDTH, 4, 4, 4, 4, 4, 4),
        "inception": narrowed(InceptionA(WIDTH, 8), 232),
        "shufflenet": models.shufflenetv2.InvertedResidual(WIDTH, WIDTH, 1),
        "mnasnet": mnasnet._InvertedResidual(WIDTH, WIDTH, 5, 1, 3),
        "mobilenet_v2": mobilenetv2.InvertedResidual(WIDTH, WIDTH, 1, 2),
        "mobilenet_v3": mobilenetv3.InvertedResidual(
            mobilenetv3.InvertedResidualConfig(WIDTH, 5, 32, WIDTH, True, "HS", 1, 1, 1), norm
        ),
        "efficientnet": efficientnet.MBConv(efficientnet.MBConvConfig(2, 3, 1, WIDTH, WIDTH, 1), 0.1, norm),
        "efficientnet_v2": efficientnet.FusedMBConv(
            efficientnet.FusedMBConvConfig(2, 3, 1, WIDTH, WIDTH, 1), 0.1, norm
        ),
        "regnet": regnet.ResBottleneckBlock(WIDTH, WIDTH, 1, norm, nn.ReLU, 8, 1.0, 0.25),
        "convnext": convnext.CNBlock(WIDTH, 0.5, 0.1),
        "vit": OnTokens(models.vision_transformer.EncoderBlock(2, WIDTH, 32, 0.0, 0.0)),
        "swin": channels_last(swin.SwinTransformerBlock(WIDTH, 2, [7, 7], [3, 3])),
        "swin_v2": channels_last(swin.SwinTransformerBlockV2(WIDTH, 2, [7, 7], [3, 3])),
        "maxvit": maxvit.MaxVitLayer(WIDTH, WIDTH, 0.25, 2, 1, norm, nn.GELU, 8, 2, 0.0, 0.0, 0.0, 4, (16, 16)),
    }


def timm_blocks():
    return {
        "timm resnet-d": zoo.resnet.Bottleneck(WIDTH, 4, attn_layer=layers.SEModule),
        "timm mobilenet_v3": mobile.InvertedResidual(
            WIDTH, WIDTH, act_layer=layers.HardSwish, se_layer=partial(mobile.SqueezeExcite, gate_layer="hard_sigmoid")
        ),
        "timm tf_efficientnet": nn.Sequential(
            mobile.InvertedResidual(WIDTH, WIDTH, 5, 2, pad_type="same"), nn.Upsample(scale_factor=2)
        ),
        "timm convnext_v2": zoo.convnext.ConvNeXtBlock(WIDTH, use_grn=True, ls_init_value=0.5),
        "timm vit": OnTokens(zoo.vision_transformer.Block(WIDTH, 2, qkv_bias=True)),
        "timm swin": channels_last(
            zoo.swin_transformer.SwinTransformerBlock(
                WIDTH, (16, 20), 2, window_size=7, shift_size=3, always_partition=True, dynamic_mask=True
            )
        ),
        "timm regnet": zoo.regnet.Bottleneck(WIDTH, WIDTH, group_size=8),
        "timm res2net": zoo.res2net.Bottle2neck(WIDTH, 4, base_width=64, norm_layer=nn.BatchNorm2d),
        "timm resnest": zoo.resnest.ResNestBottleneck(WIDTH, 4, radix=2, norm_layer=nn.BatchNorm2d),
        "timm resnet_v2": zoo.resnetv2.PreActBottleneck(
            WIDTH, WIDTH, norm_layer=partial(layers.GroupNormAct, num_groups=2)
        ),
    }


class Branches(nn.Module):
    """Blocks side by side, so that one export covers many and an error in any shows."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleDict(blocks)

    def forward(self, maps):
        return sum(block(maps) for block in self.blocks.values()) / len(self.blocks)


def blocks_by_group():
    """MaxViT is alone, because it takes one square size only."""
    torch.manual_seed(0)
    own = torchvision_blocks()
    return {"maxvit": {"maxvit": own.pop("maxvit")}, "torchvision": own, "timm": timm_blocks()}


def detector_with(block, **options):
    """Its scores are far enough apart not to tie."""
    backbone = nn.Sequential(OrderedDict(stem=Conv2dNormActivation(3, WIDTH, 8, 8, 0), block=block))
    backbone.out_channels = WIDTH
    defaults = {
        "min_size": 128,
        "max_size": 192,
        "rpn_anchor_generator": AnchorGenerator(((24,),), ((0.5, 1.0, 2.0),)),
        "box_roi_pool": MultiScaleRoIAlign(["0"], 3, 2),
        "box_head": TwoMLPHead(WIDTH * 9, 32),
        "box_predictor": FastRCNNPredictor(32, 3),
        "rpn_pre_nms_top_n_test": 50,
        "rpn_post_nms_top_n_test": 20,
        "box_score_thresh": 0.0,
        "box_detections_per_img": 10,
    }
    model = FasterRCNN(backbone, **(defaults | options)).eval()
    with torch.no_grad():
        for layer in (model.rpn.head.conv[0][0], model.rpn.head.cls_logits, model.roi_heads.box_predictor.cls_score):
            layer.weight.normal_(std=0.3)
    return model

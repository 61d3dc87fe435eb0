"""Bringing a model that an older torchvision pickled up to today's, with the behaviour that it had then."""

from typing import Any

from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

_ADDED_SINCE: dict[type, dict[str, Any]] = {
    GeneralizedRCNN: {"_has_warned": False},
    GeneralizedRCNNTransform: {"fixed_size": None, "size_divisible": 32, "_skip_resize": False},
    RegionProposalNetwork: {"score_thresh": 0.0},
    MultiScaleRoIAlign: {"canonical_scale": 224, "canonical_level": 4},
    FrozenBatchNorm2d: {"eps": 0.0},
}


def modernise(model: nn.Module) -> list[str]:
    """Returns what had to be filled in."""
    filled = []
    for layer in list(model.modules()):
        defaults = next((each for kind, each in _ADDED_SINCE.items() if isinstance(layer, kind)), {})
        for name in defaults.keys() - vars(layer).keys():
            setattr(layer, name, defaults[name])
            filled.append(name)
        if type(layer) is RPNHead and type(layer.conv) is nn.Conv2d:  # its forward() used to apply the ReLU
            layer.conv = nn.Sequential(nn.Sequential(layer.conv, nn.ReLU()))
            filled.append("the RPN's ReLU")
        if isinstance(layer, AnchorGenerator) and layer.cell_anchors is None:  # they were made at the first call
            layer.cell_anchors = list(map(layer.generate_anchors, layer.sizes, layer.aspect_ratios))
            filled.append("cell_anchors")
    return sorted(set(filled))

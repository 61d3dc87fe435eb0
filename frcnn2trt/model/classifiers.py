"""A torchvision classifier's layers as a backbone of one level."""

from contextlib import nullcontext
from itertools import takewhile

import torch
import torchvision
from torch import nn


def classifier_backbone(name: str) -> nn.Sequential:
    # RegNet works out its widths with real tensors.
    with torch.device("cpu") if name.startswith("regnet") else nullcontext():
        classifier = torchvision.models.get_model(name, weights=None)
    before_pooling = takewhile(lambda layer: not isinstance(layer, nn.AdaptiveAvgPool2d), classifier.children())
    backbone = getattr(classifier, "features", None) or nn.Sequential(*before_pooling)
    head = classifier.fc if hasattr(classifier, "fc") else classifier.classifier
    first = next(layer for layer in head.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    backbone.out_channels = first.weight.shape[1] // (7 * 7 if name.startswith("vgg") else 1)
    return backbone

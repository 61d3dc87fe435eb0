"""The untouched torchvision model, watched through forward hooks that change nothing."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.image_list import ImageList

from frcnn2trt.contract import Contract
from frcnn2trt.runtime.feed import Detections
from frcnn2trt.static.layers import foldable_pairs

FP16_MAX = 65504.0


@dataclass(frozen=True)
class Trace:
    """One call of the model: its detections, and what its stages computed on the way."""

    detections: list[Detections]
    images: ImageList
    features: Any
    rpn_head: tuple[list[Tensor], list[Tensor]]
    proposals: list[Tensor]
    predictions: tuple[Tensor, Tensor]


class Reference:
    """A private FP32 copy on the CPU. `peaks` has the largest magnitude at each layer that the graph runs in FP16."""

    def __init__(self, model: FasterRCNN, contract: Contract) -> None:
        self.model = copy.deepcopy(model).cpu().float().eval()
        self.peaks: dict[str, float] = {}
        self._seen: dict[str, Any] = {}
        for name in ("transform", "backbone", "rpn.head", "rpn", "roi_heads.box_predictor"):
            self.model.get_submodule(name).register_forward_hook(partial(self._remember, name))
        if contract.input.size is None and self.model.roi_heads.box_roi_pool.scales is None:
            # torchvision keeps the pooling scales of its first call, which a very thin image would distort.
            self([torch.zeros(contract.channels, 3, 4)])
        for name, layer in self._fp16_layers(contract.precision):
            layer.register_forward_hook(partial(self._measure, name))

    def __call__(self, images: Sequence[Tensor]) -> Trace:
        with torch.no_grad():
            detections = self.model(list(images))
        seen, self._seen = self._seen, {}
        return Trace(
            detections,
            seen["transform"][0],
            seen["backbone"],
            seen["rpn.head"],
            seen["rpn"][0],
            seen["roi_heads.box_predictor"],
        )

    def _fp16_layers(self, precision: str) -> list[tuple[str, nn.Module]]:
        if precision != "fp16":  # an INT8 graph pools the backbone's features in FP16
            return [("backbone", self.model.backbone)] if precision == "int8" else []
        # Once batch norm is folded in, the bare convolution's output no longer exists.
        folded = {getattr(parent, conv) for parent, conv, _ in foldable_pairs(self.model)}
        stages = ("backbone", "rpn.head", "roi_heads.box_head", "roi_heads.box_predictor")
        return [each for each in self.model.named_modules() if each[0].startswith(stages) and each[1] not in folded]

    def _remember(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        self._seen[name] = output

    def _measure(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        values = list(output.values()) if isinstance(output, dict) else [output]
        values += inputs if isinstance(layer, nn.Conv2d) else ()  # sums and concatenations have no layer of their own
        for value in values:
            if isinstance(value, Tensor) and value.numel():
                low, high = value.aminmax()
                self.peaks[name] = max(self.peaks.get(name, 0.0), -float(low), float(high))

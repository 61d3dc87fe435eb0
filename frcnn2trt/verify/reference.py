"""The user's whole model, watched through forward hooks. They change nothing but that masks stay compact."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import clip_boxes_to_image

from frcnn2trt.exporter.eager import to_tensor
from frcnn2trt.model.support import UserModel
from frcnn2trt.runtime.feed import rescaled, size_of
from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.kinds.kind import Detections, select
from frcnn2trt.static.layers import foldable_pairs
from frcnn2trt.static.wrapper import as_levels

_WATCHED = ("transform", "backbone", "rpn.head", "rpn", "roi_heads.box_head", "roi_heads.box_predictor")


@dataclass(frozen=True)
class Trace:
    """One call of the model: its detections, and what its stages computed on the way."""

    detections: list[Detections]
    images: ImageList
    features: dict[str, Tensor]
    objectness: list[Tensor]
    anchor_deltas: list[Tensor]
    proposals: list[Tensor]
    logits: Tensor
    deltas: Tensor


class Reference:
    """A private FP32 copy on the CPU. `peaks` has the largest magnitude at each layer that the graph runs in FP16."""

    def __init__(self, user: UserModel, contract: Contract) -> None:
        own = user.copy()
        self._whole, self.model, self.contract = own.whole, own.core, contract
        self.peaks: dict[str, float] = {}
        self._seen: dict[str, Any] = {}
        for name in _WATCHED:
            self.model.get_submodule(name).register_forward_hook(partial(self._remember, name))
        self.model.roi_heads.register_forward_hook(self._keep_compact)
        # torchvision keeps the pooling scales of its first call, which a very thin image would distort.
        self.is_primed = contract.input.size is None and self.model.roi_heads.box_roi_pool.scales is None
        if self.is_primed:
            self([np.zeros((*contract.resize.usual, contract.channels), np.float32)])
        for name, layer in self._fp16_layers(contract.precision):
            layer.register_forward_hook(partial(self._measure, name))

    def __call__(self, frames: Sequence[np.ndarray]) -> Trace:
        with torch.no_grad():
            results = self._whole([to_tensor(frame, self.contract) for frame in frames])
        seen, self._seen = self._seen, {}
        (images, _), (proposals, _) = seen["transform"], seen["rpn"]
        (objectness, anchor_deltas), (logits, deltas) = seen["rpn.head"], seen["roi_heads.box_predictor"]
        detections = [{key: values.numpy() for key, values in each.items()} for each in results]
        if self.contract.vectors:
            self._add_vectors(detections, seen)
        return Trace(
            detections=detections,
            images=images,
            features=as_levels(seen["backbone"]),
            objectness=objectness,
            anchor_deltas=anchor_deltas,
            proposals=proposals,
            logits=logits,
            deltas=deltas,
        )

    def runners_up(self, trace: Trace, frames: Sequence[np.ndarray]) -> list[Detections]:
        """What it would also report with a far lower score threshold and a longer list."""
        heads = copy.copy(self.model.roi_heads)
        heads.score_thresh, heads.detections_per_img = heads.score_thresh / 20, 5 * heads.detections_per_img + 100
        sizes = trace.images.image_sizes
        longer = final_stage(heads, trace.logits, trace.deltas, trace.proposals, sizes)
        return [
            select(in_frame(found, size, frame, self.contract), slice(len(reported["scores"]), None))
            for found, size, frame, reported in zip(longer, sizes, frames, trace.detections, strict=True)
        ]

    def _add_vectors(self, detections: list[Detections], seen: dict[str, Any]) -> None:
        """torchvision does not say which proposal a detection came from, so it is found by its score and its box."""
        (images, _), (proposals, _), (logits, deltas) = seen["transform"], seen["rpn"], seen["roi_heads.box_predictor"]
        counts = [len(each) for each in proposals]
        tables = {"probabilities": logits.softmax(dim=1), "features": seen["roi_heads.box_head"].flatten(1)}
        boxes = self.model.roi_heads.box_coder.decode(deltas, proposals).split(counts)
        for image, (found, chosen) in enumerate(zip(detections, seen["chosen"], strict=True)):
            own = {name: table.split(counts)[image] for name, table in tables.items()}
            decoded = clip_boxes_to_image(boxes[image], images.image_sizes[image])[:, found["labels"]]
            gaps = (own["probabilities"][:, found["labels"]] - torch.from_numpy(found["scores"])).abs()
            rows = (gaps + (decoded - chosen).abs().sum(dim=2)).argmin(dim=0) if counts[image] else found["labels"]
            found |= {name: own[name][rows].numpy() for name in self.contract.vectors}

    def _keep_compact(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        """Under another key, masks are not pasted, which would take memory for every box times every pixel."""
        self._seen["chosen"] = [each["boxes"] for each in output[0]]
        for each in output[0]:
            if "masks" in each:
                each["box_masks"] = each.pop("masks")[:, 0]

    def _fp16_layers(self, precision: str) -> list[tuple[str, nn.Module]]:
        if precision != "fp16":  # an INT8 graph pools the backbone's features in FP16
            return [("backbone", self.model.backbone)] if precision == "int8" else []
        # Once batch norm is folded in, the bare convolution's output no longer exists.
        folded = {getattr(parent, conv) for parent, conv, _ in foldable_pairs(self.model)}
        parts = ("backbone", "rpn.head", "roi_heads.")
        return [each for each in self.model.named_modules() if each[0].startswith(parts) and each[1] not in folded]

    def _remember(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        self._seen[name] = output

    def _measure(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        values = list(output.values()) if isinstance(output, dict) else [output]
        values += inputs if isinstance(layer, nn.Conv2d) else ()  # sums and concatenations have no layer of their own
        for value in values:
            if isinstance(value, Tensor) and value.numel():
                low, high = value.aminmax()
                self.peaks[name] = max(self.peaks.get(name, 0.0), -float(low), float(high))


def final_stage(heads: Any, logits: Tensor, deltas: Tensor, proposals: list[Tensor], sizes: Any) -> list[Detections]:
    """torchvision's own decoding and suppression, in the resized images' pixels."""
    results = zip(*heads.postprocess_detections(logits, deltas, proposals, sizes), strict=True)
    return [{"boxes": box.numpy(), "scores": score.numpy(), "labels": label.numpy()} for box, score, label in results]


def in_frame(found: Detections, resized: tuple[int, int], frame: np.ndarray, contract: Contract) -> Detections:
    return rescaled(found, resized, size_of(frame), contract.kinds[:1])

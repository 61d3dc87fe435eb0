"""EfficientNMS_TRT's documented behaviour, for running a graph that ends in it without TensorRT."""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from frcnn2trt.graph.plugin import PLUGIN_PAIRS


def efficient_nms(boxes: Tensor, scores: Tensor, attributes: dict[str, Any]) -> dict[str, Tensor]:
    """Corner boxes [B,N,C or 1,4] and scores [B,N,C] -> the four outputs."""
    batch, _, classes = scores.shape
    limit = attributes["max_output_boxes"]
    outputs = {
        "num_dets": torch.zeros(batch, 1, dtype=torch.int32),
        "det_boxes": torch.zeros(batch, limit, 4),
        "det_scores": torch.zeros(batch, limit),
        "det_classes": torch.zeros(batch, limit, dtype=torch.int32),
    }
    foreground = torch.arange(classes) != attributes["background_class"]
    for image in range(batch):
        rows, labels = torch.nonzero((scores[image] >= attributes["score_threshold"]) & foreground, as_tuple=True)
        best = scores[image, rows, labels].argsort(descending=True, stable=True)[:PLUGIN_PAIRS]
        rows, labels = rows[best], labels[best]
        candidates, confidence = boxes[image].expand(-1, classes, -1)[rows, labels], scores[image, rows, labels]
        groups = torch.zeros_like(labels) if attributes.get("class_agnostic") else labels
        kept = batched_nms(candidates, confidence, groups, attributes["iou_threshold"])[:limit]
        outputs["num_dets"][image] = len(kept)
        for name, values in (("det_boxes", candidates), ("det_scores", confidence), ("det_classes", labels)):
            outputs[name][image, : len(kept)] = values[kept]
    return outputs

"""EfficientNMS_TRT's behaviour, for running a graph that ends in it without TensorRT."""

from typing import Any

import numpy as np

from frcnn2trt.artefact.plugin import PLUGIN_PAIRS
from frcnn2trt.runtime.runner import Outputs
from frcnn2trt.spec.kinds.boxes import overlaps


def efficient_nms(boxes: np.ndarray, scores: np.ndarray, attributes: dict[str, Any]) -> Outputs:
    """Corner boxes [B,N,C,4] and scores [B,N,C] -> the four outputs."""
    batch, _, classes = scores.shape
    limit = attributes["max_output_boxes"]
    outputs: Outputs = {
        "num_dets": np.zeros((batch, 1), np.int32),
        "det_boxes": np.zeros((batch, limit, 4), np.float32),
        "det_scores": np.zeros((batch, limit), np.float32),
        "det_classes": np.zeros((batch, limit), np.int32),
    }
    foreground = np.arange(classes) != attributes["background_class"]
    for image in range(batch):
        rows, labels = np.nonzero((scores[image] >= attributes["score_threshold"]) & foreground)
        best = np.argsort(-scores[image, rows, labels], kind="stable")[:PLUGIN_PAIRS]
        rows, labels = rows[best], labels[best]
        candidates, confidence = boxes[image, rows, labels], scores[image, rows, labels]
        kept = _suppress(candidates, labels, attributes["iou_threshold"], limit)
        outputs["num_dets"][image] = len(kept)
        for name, values in (("det_boxes", candidates), ("det_scores", confidence), ("det_classes", labels)):
            outputs[name][image, : len(kept)] = values[kept]
    return outputs


def _suppress(boxes: np.ndarray, labels: np.ndarray, threshold: float, limit: int) -> list[int]:
    """Unlike torchvision, the plugin also suppresses at an overlap equal to the threshold."""
    kept: list[int] = []
    waiting = np.ones(len(boxes), bool)
    while waiting.any() and len(kept) < limit:
        kept.append(best := int(waiting.argmax()))
        waiting &= (overlaps(boxes[best, None], boxes)[0] < threshold) | (labels != labels[best])
        waiting[best] = False
    return kept

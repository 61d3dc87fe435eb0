"""Trying an engine on tied scores, whose order TensorRT's top-k does not promise."""

import numpy as np

from frcnn2trt.runtime.detector import Detector
from frcnn2trt.spec.kinds.kind import Detections
from frcnn2trt.static.settings import DetectionSettings
from frcnn2trt.verify.agreement import duplicate_count

_TILES = 2


def tie_problems(engine: Detector, graph: Detector, frame: np.ndarray, settings: DetectionSettings) -> list[str]:
    """Which of two tied boxes wins is free. The result must still be sorted, suppressed, and about as long."""
    tile = frame[: len(frame) // _TILES * _TILES : _TILES, : frame.shape[1] // _TILES * _TILES : _TILES]
    frames = {
        "a flat picture": np.full_like(frame, frame.mean()),
        "a tiled picture": np.tile(tile, (_TILES, _TILES, 1)),
    }
    problems = []
    for name, tied in frames.items():
        (ours,), (expected,) = engine.detect([tied]), graph.detect([tied])
        if problem := _problem(ours, expected, settings):
            problems.append(f"With tied scores, on {name}, the engine's detections {problem}.")
    return problems


def _problem(ours: Detections, expected: Detections, settings: DetectionSettings) -> str | None:
    count, wanted = len(ours["scores"]), len(expected["scores"])
    if not all(np.isfinite(values).all() for values in ours.values()):
        return "hold NaN or infinity"
    if (np.diff(ours["scores"]) > 0).any():
        return "are out of order"
    if duplicate_count(ours, settings.nms_thresh):
        return "hold duplicates"
    return f"number {count}, and the ONNX graph's {wanted}" if abs(count - wanted) > 3 + wanted / 4 else None

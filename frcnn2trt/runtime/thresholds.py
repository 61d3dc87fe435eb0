"""A caller's own score threshold, for all classes or for each."""

from collections.abc import Mapping
from numbers import Real

import numpy as np

from frcnn2trt.base.errors import InputError, suggest
from frcnn2trt.spec.kinds.kind import Detections, select

MinScore = float | Mapping[str, float]


def thresholds_by_label(min_score: MinScore, classes: list[str]) -> np.ndarray:
    """Classes that a mapping does not name keep every detection."""
    named = min_score if isinstance(min_score, Mapping) else dict.fromkeys(classes, min_score)
    for name, score in named.items():
        if name not in classes:
            raise InputError(f"The model has no class {name!r} to give a score for. {suggest(str(name), classes[1:])}")
        if not isinstance(score, Real) or not 0 <= float(score) <= 1:
            raise InputError(f"A minimum score is a number from 0 to 1, not {score!r}.")
    return np.array([named.get(name, 0) for name in classes], np.float32)


def above(found: Detections, thresholds: np.ndarray) -> Detections:
    return select(found, found["scores"] >= thresholds[found["labels"]])

"""Errors that all point one way. Rounding's do not, and a fault's do, however small each one is."""

import math
from dataclasses import dataclass

import numpy as np

from frcnn2trt.spec.kinds.boxes import sides
from frcnn2trt.spec.kinds.kind import Detections

BOX_MEASURES = ("x", "y", "width", "height")
MEASURES = (*BOX_MEASURES, "score")
_MOST_KEPT = 20_000  # more would not narrow the estimate enough to matter
_CERTAINTY = 3.3  # standard deviations: one right graph in a thousand fails a measure by chance


@dataclass(frozen=True)
class Drift:
    """The median of one signed, relative error, and the range in which its true value lies."""

    median: float
    low: float
    high: float

    def exceeds(self, limit: float) -> bool:
        return self.low > limit or self.high < -limit


class DriftMeter:
    def __init__(self) -> None:
        self._errors = np.zeros((0, len(MEASURES)))

    def add(self, theirs: Detections, ours: Detections) -> None:
        """The same rows are pairs."""
        if len(self._errors) >= _MOST_KEPT:
            return
        size, moved = np.maximum(sides(theirs["boxes"]), 1), ours["boxes"] - theirs["boxes"]
        shift, growth = (moved[:, :2] + moved[:, 2:]) / 2 / size, sides(moved) / size
        gain = ours["scores"] / np.maximum(theirs["scores"], 1e-12) - 1
        self._errors = np.concatenate([self._errors, np.column_stack([shift, growth, gain])])

    def estimates(self) -> dict[str, Drift]:
        """By a sign test, which the few boxes that a tipped decision moves far cannot sway. Empty for too few pairs."""
        count = len(self._errors)
        spare = math.floor((count - _CERTAINTY * math.sqrt(count)) / 2)
        if spare < 0 or not count:
            return {}
        columns = zip(MEASURES, np.sort(self._errors, axis=0).T, strict=True)
        return {
            name: Drift(float(np.median(each)), float(each[spare]), float(each[-1 - spare])) for name, each in columns
        }

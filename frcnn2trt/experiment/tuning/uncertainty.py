"""How far a loss of mAP could be owed to the choice of images."""

import copy
from typing import Any, NamedTuple

import numpy as np

from frcnn2trt.verify.accuracy import Scorecard, precisions

_RESAMPLES = 60


class Loss(NamedTuple):
    value: float
    margin: float  # two standard errors

    def __str__(self) -> str:
        return f"{self.value:+.3f} ± {self.margin:.3f}"


def loss_of(baseline: Scorecard, candidate: Scorecard) -> Loss:
    """By a paired bootstrap over the images, which both have scored in the same order."""
    theirs, ours, rng = baseline.evaluation(), candidate.evaluation(), np.random.default_rng(0)
    count = len(theirs.params.imgIds)
    draws = [np.arange(count), *(rng.integers(count, size=count) for _ in range(_RESAMPLES))]
    value, *others = (_map_on(theirs, draw) - _map_on(ours, draw) for draw in draws)
    return Loss(value, 2 * float(np.nanstd(others)))


def _map_on(evaluation: Any, images: np.ndarray) -> float:
    drawn, count = copy.copy(evaluation), len(images)
    # pycocotools keeps its matches by class, and within a class by image.
    drawn.evalImgs = [
        evaluation.evalImgs[first + each] for first in range(0, len(evaluation.evalImgs), count) for each in images
    ]
    return float(np.nanmean(precisions(drawn)))

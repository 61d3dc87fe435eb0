"""Timing several runs in turn, so that a drift in the machine's speed affects them all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from frcnn2trt.base.progress import Stage

WARM_UP = 2
# Long enough for the last contender's OpenMP threads to stop spinning.
_PAUSE_SECONDS = 0.03

Batch = TypeVar("Batch")


@dataclass(frozen=True)
class Timing:
    name: str
    batch: int
    median_ms: float
    p95_ms: float
    images_per_second: float
    ratios: dict[str, float]  # this median over each other contender's


def time_in_turn(
    runs: Mapping[str, Callable[[Batch], Any]], inputs: Sequence[Batch], batch: int, repeats: int, stage: Stage
) -> list[Timing]:
    if not runs:
        return []
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(WARM_UP + repeats):
        stage.update("warming up" if number < WARM_UP else "timing", number, WARM_UP + repeats)
        for name, run in runs.items():
            time.sleep(_PAUSE_SECONDS)
            start = time.perf_counter()
            run(inputs[number % len(inputs)])
            samples[name].append((time.perf_counter() - start) * 1000)
    return summarise({name: times[WARM_UP:] for name, times in samples.items()}, batch)


def summarise(milliseconds: Mapping[str, Sequence[float]], batch: int) -> list[Timing]:
    medians = {name: float(np.median(times)) for name, times in milliseconds.items()}
    return [
        Timing(
            name,
            batch,
            median,
            float(np.percentile(milliseconds[name], 95)),
            batch * 1000 / median,
            {other: median / theirs for other, theirs in medians.items() if other != name},
        )
        for name, median in medians.items()
    ]

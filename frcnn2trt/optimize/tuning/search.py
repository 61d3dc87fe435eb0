"""Choosing on one part of the images, and confirming on the other."""

from dataclasses import dataclass, replace

import numpy as np

from frcnn2trt.base.progress import Progress
from frcnn2trt.data.annotations import Dataset
from frcnn2trt.exporter.pipeline import Prepared
from frcnn2trt.judge.accuracy import Loss, loss_of
from frcnn2trt.optimize.tuning import choices
from frcnn2trt.optimize.tuning.choices import Choice
from frcnn2trt.optimize.tuning.sweep import Scored, Sweep

FEWEST_IMAGES = 8
_MOST_TO_CHOOSE_ON, _MOST_CONFIRMATIONS = 100, 8
_HOPELESS = 0.03  # past the limit by this much, a lower resolution will not recover
_NEXT_STEP = 1.05  # a choice that was not confirmed gives way to one with this much more work


@dataclass(frozen=True)
class Confirmation:
    scored: Scored
    loss: Loss  # on the images that had no part in choosing it
    holds: bool


@dataclass(frozen=True)
class Search:
    own: Scored
    tried: list[Scored]
    confirmations: list[Confirmation]
    images: tuple[int, int]  # to choose on, and to confirm on


def search(prepared: Prepared, dataset: Dataset, limit: float, progress: Progress) -> Search:
    sweep, own = Sweep(prepared), Choice.of(prepared.built.model)
    choosing, confirming = _split(dataset)
    tried: list[Scored] = []
    with progress.stage("Search") as stage:
        levels = choices.level_sets(own)
        for limits in choices.resolutions(own, prepared.static.contract):
            grid = [
                Choice(limits, each, per_level, proposals)
                for each in levels
                for per_level, numbers in choices.counts(own).items()
                for proposals in numbers
                if each == own.levels or per_level < own.per_level  # fewer levels need fewer candidates
            ]
            tried += (scored := sweep.score(grid, choosing, stage))
            hopeful = {each.choice.levels for each in scored if tried[0].map - each.map <= limit + _HOPELESS}
            if not (levels := [each for each in levels if each in hopeful]):
                break
        stage.result = f"{len(tried)} choices on {len(choosing.images.paths)} images"
    with progress.stage("Confirm") as stage:
        (standard,), confirmations = sweep.score([own], confirming, stage), list[Confirmation]()
        waiting = [each for each in tried if tried[0].map - each.map <= limit and each.work < tried[0].work]
        while waiting and len(confirmations) < _MOST_CONFIRMATIONS and sum(each.holds for each in confirmations) < 2:
            best = min(waiting, key=lambda each: each.work)
            loss = loss_of(standard.scorecard, sweep.score([best.choice], confirming, stage)[0].scorecard)
            confirmations.append(Confirmation(best, loss, loss.value <= limit))
            step = _NEXT_STEP ** len(confirmations)
            waiting = [each for each in waiting if each.work >= step * best.work]
        held = sum(each.holds for each in confirmations)
        stage.result = f"{held} of {len(confirmations)} hold on {len(confirming.images.paths)} other images"
    return Search(tried[0], tried, confirmations, (len(choosing.images.paths), len(confirming.images.paths)))


def _split(dataset: Dataset) -> tuple[Dataset, Dataset]:
    paths = dataset.images.paths
    order, count = np.random.default_rng(0).permutation(len(paths)), min(len(paths) // 2, _MOST_TO_CHOOSE_ON)
    first, second = (
        replace(dataset, images=replace(dataset.images, paths=[paths[index] for index in sorted(part)]))
        for part in (order[:count], order[count:])
    )
    return first, second

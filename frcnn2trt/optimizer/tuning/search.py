"""Choosing on one part of the images, and confirming on the other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from frcnn2trt.base.progress import Progress, Stage
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.exporter.assemble import StaticModel
from frcnn2trt.graft.layer import takes_any_size
from frcnn2trt.judge.losses import Limits, Losses
from frcnn2trt.optimizer.evaluator import Evaluator, detector
from frcnn2trt.optimizer.tuning import choices
from frcnn2trt.optimizer.tuning.choices import Choice
from frcnn2trt.optimizer.tuning.sweep import Scored, Sweep, ap_by_class

_MOST_TO_CHOOSE_ON = 100
_MOST_CONFIRMATIONS = 8
_WANTED = 2  # confirmed choices, so that one is left if the best fails once it is exported
_HOPELESS = 0.03  # past the limit by this much, a lower resolution will not recover
_SAME_WORK = 1.05  # the estimate cannot rank choices whose work is within this ratio


@dataclass(frozen=True)
class Confirmation:
    scored: Scored
    losses: Losses  # on the images that had no part in choosing it
    excess: str | None  # None if it holds


@dataclass(frozen=True)
class TuningSearch:
    original_map: float  # on the images to choose on
    tried: list[Scored]  # the config's own first
    confirmations: list[Confirmation]
    choosing: ImageFiles
    confirming: ImageFiles

    @property
    def own(self) -> Scored:
        return self.tried[0]


def search(static: StaticModel, evaluator: Evaluator, limits: Limits, progress: Progress) -> TuningSearch:
    choosing, confirming = evaluator.split(0.5, _MOST_TO_CHOOSE_ON)
    original = ap_by_class(evaluator.original_on(choosing))
    original_map = float(np.nanmean(original))
    with progress.stage("Search") as stage:
        sweep = Sweep(static, evaluator)
        tried = _sweep(sweep, static, choosing, original_map - limits.mean - _HOPELESS, stage)
        stage.result = f"{len(tried)} choices on {len(choosing.paths)} images"
    with progress.stage("Confirm") as stage:
        model = static.description.copy()
        waiting = [each for each in within_limits(tried, original, limits) if each.work < tried[0].work]
        confirmations: list[Confirmation] = []
        held = 0
        while waiting and len(confirmations) < _MOST_CONFIRMATIONS and held < _WANTED:
            best = safest_of_cheapest(waiting)
            losses = evaluator.losses(detector(best.choice.applied_to(model), static.contract), confirming, stage)
            confirmations.append(Confirmation(best, losses, losses.excess(limits)))
            held += confirmations[-1].excess is None
            # The steps grow, so that a few confirmations span the range.
            waiting = [each for each in waiting if each.work >= _SAME_WORK ** len(confirmations) * best.work]
        stage.result = f"{held} of {len(confirmations)} hold on {len(confirming.paths)} other images"
    return TuningSearch(original_map, tried, confirmations, choosing, confirming)


def within_limits(tried: Sequence[Scored], original: np.ndarray, limits: Limits) -> list[Scored]:
    """Among a hundred choices some score well by luck. So one counts only if its nearest safer ones hold too."""

    def holds(by_class: np.ndarray) -> bool:
        losses = original - by_class
        return bool(np.nanmean(losses) <= limits.mean and np.nanmax(losses) <= limits.per_class)

    found = []
    for each in tried:
        safer = [other for other in tried if other.choice != each.choice and other.choice.covers(each.choice)]
        nearest = [
            one for one in safer if not any(one is not other and one.choice.covers(other.choice) for other in safer)
        ]
        if holds(each.by_class) and holds(np.mean([other.by_class for other in nearest or [each]], axis=0)):
            found.append(each)
    return found


def safest_of_cheapest(candidates: Sequence[Scored]) -> Scored:
    least = min(each.work for each in candidates)
    return max((each for each in candidates if each.work <= _SAME_WORK * least), key=lambda each: each.choice.extents)


def _sweep(sweep: Sweep, static: StaticModel, images: ImageFiles, lowest_map: float, stage: Stage) -> list[Scored]:
    """From the config's own resolution down, for as long as some choice reaches `lowest_map`."""
    own = Choice.of(static.description)
    levels = choices.level_sets(own)
    tried: list[Scored] = []
    may_resize = takes_any_size(static.description.backbone)
    for limits in choices.resolutions(own, static.contract) if may_resize else [own.limits]:
        grid = [
            Choice(limits, each, per_level, proposals)
            for each in levels
            for per_level, numbers in choices.counts(own).items()
            for proposals in numbers
            if each == own.levels or per_level < own.per_level  # fewer levels need fewer candidates
        ]
        scored = sweep.score(grid, images, stage)
        tried += scored
        hopeful = {each.choice.levels for each in scored if each.map >= lowest_map}
        if not (levels := [each for each in levels if each in hopeful]):
            break
    return tried

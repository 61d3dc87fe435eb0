"""Searching for the settings that bring a model nearest to a results file, one setting at a time.

The distance falls steadily towards the right size and the right anchors, and drops to the file's rounding once every
setting is right. A setting moves only for a clear gain, so noise from another JPEG decoder leaves it where it was.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from frcnn2trt.autoconfig.search import usual_ratios
from frcnn2trt.autoconfig.solver.distance import Distances
from frcnn2trt.autoconfig.solver.settings import IMAGENET_MEAN, IMAGENET_STD, Settings, normalised_twice
from frcnn2trt.judge.pixel_fit import PixelChange, fit_pixels
from frcnn2trt.spec.sizes import UNRESIZED_LIMIT

EXACT = 1.4  # a distance that the file's rounding explains
_CLEAR_GAIN = 0.85  # of the distance that is left
_ROUNDS = 3
_FEW_TARGETS = 14  # enough to compare sizes, each of which costs a pass through the backbone
_MANY_TARGETS = 40
_USUAL_LIMITS = ((800, 1333), (320, 640))
_COARSE_SIZES = (100, 128, 160, 200, 256, 320, 400, 512, 640, 800, 1024)
_SQUARE_SIDES = (224, 256, 300, 320, 416, 512, 640, 800, 1024)
_USUAL_SCALES = (1, 0.5, 2, 0.25, 4)
_ODD_SCALES = (0.125, 0.375, 0.625, 0.75, 0.875, 1.125, 1.25, 1.5, 3)
_NICE_RATIOS = (0.2, 0.25, 0.33, 0.4, 0.5, 0.6, 0.67, 0.75, 0.8, 1.0, 1.25, 1.33, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0)
_MOST_SHIFTS = 4
_SMALLEST_SIZE = 32
_SCANNED = 9  # sizes on either side of the best, 2% apart


class Search:
    """`best` is the nearest settings so far. `adjustable` names those beyond size and pixels that a config can set."""

    def __init__(self, distances: Distances, start: Settings, level_names: list[str], adjustable: set[str]) -> None:
        self.best = start
        self._start = start
        self._distances = distances
        self._level_names = level_names
        self._adjustable = adjustable
        # The squarest images come first, because max_size is least likely to bind on them.
        examples = distances.examples
        self._elongations = [max(each.size) / min(each.size) for each in examples]
        counts = [len(each.expected["scores"]) for each in examples]
        order = sorted(range(len(examples)), key=lambda index: (round(self._elongations[index], 1), -counts[index]))
        self._few = _enough(order, distances.target_counts, _FEW_TARGETS)
        alike = [index for index in order if self._elongations[index] <= 1.05 * self._elongations[self._few[-1]]]
        self._many = _enough(alike, distances.target_counts, _MANY_TARGETS)
        self._longest = max(order, key=self._elongations.__getitem__)

    def distance(self, settings: Settings) -> float:
        return self._distances(settings, self._many)

    @property
    def is_exact(self) -> bool:
        return self._distances(self.best, self._few) < 3 * EXACT and self.distance(self.best) <= EXACT

    def solve(self) -> Settings:
        """From any start."""
        self._run([self._usual_setups, self._exact_pooling, self._coarse_size, self._recheck_pixels])
        self._run([self._square, self._fine_size, self._scan_sizes])
        for number in range(_ROUNDS):
            before = self.best
            self._run(
                [
                    self._pooling,
                    self._anchors,
                    self._usual_pixels,
                    self._eps,
                    self._any_pixels,
                    self._shift_mean,
                    self._fine_size,
                ]
            )
            if self.best == before or number:
                self._run([self._each_anchor])
            if self.best == before:
                break
        self._max_size()
        return self.best

    def look_nearby(self) -> Settings:
        """A shorter search, for a config that should be right already."""
        self._run([self._pooling, self._anchors, self._usual_setups, self._fine_size, self._eps])
        return self.best

    def _run(self, steps: list[Callable[[], object]]) -> None:
        for step in steps:
            if not self.is_exact:
                step()

    def _offer(self, candidates: Iterable[Settings], images: Sequence[int], gain: float = _CLEAR_GAIN) -> bool:
        """Take the nearest if it is a gain. Of equals, the first."""
        before = self.best
        to_beat = gain * self._distances(before, images)
        for candidate in candidates:
            if (distance := self._distances(candidate, images)) < to_beat:
                self.best = candidate
                to_beat = distance
                if distance <= EXACT:
                    break
        return self.best != before

    # Sizes

    def _usual_setups(self) -> None:
        unresized = self.best.with_inputs(resize=self.best.inputs.resize.unresized())
        fits = max(max(each.size) for each in self._distances.examples) <= UNRESIZED_LIMIT
        sizes = [self.best, unresized] if fits else [self.best]
        sizes.append(self.best.with_limits(*_USUAL_LIMITS[1]))
        self._offer((each for sized in sizes for each in self._with_usual_pixels(sized, colours=False)), self._few)

    def _coarse_size(self) -> None:
        """Larger anchors make up for a larger image, so each size is tried with several."""
        sizes = [self.best, *(self.best.with_limits(*each) for each in _USUAL_LIMITS), *map(self._sized, _COARSE_SIZES)]
        scales = _USUAL_SCALES if "anchors" in self._adjustable else (1,)
        self._offer((each.with_anchors_scaled(scale) for each in sizes for scale in scales), self._few, gain=0.95)

    def _recheck_pixels(self) -> None:
        if self._usual_pixels():  # the sizes were compared on the wrong pixels
            self._run([self._coarse_size])

    def _fine_size(self) -> None:
        if self.best.inputs.resize.fixed_size:
            return
        self._offer_sizes_near(self._descend(self._short_side, self._sized, self._few))

    def _scan_sizes(self) -> None:
        """A size whose grid of features happens to line up with the right one's is a false dip."""
        if self.best.inputs.resize.fixed_size:
            return
        side = self._short_side
        step = max(side // 50, 2)
        sides = [side + step * place for place in range(-_SCANNED, _SCANNED + 1)]
        nearest = min(sides, key=lambda each: self._distances(self._sized(each), self._few))
        self._offer_sizes_near(self._descend(nearest, self._sized, self._few, first_step=step // 2))

    @property
    def _short_side(self) -> int:
        return min(self.best.inputs.resize.resized(self._distances.examples[self._few[0]].size))

    def _offer_sizes_near(self, side: int) -> None:
        before = self.best
        image = self._distances.examples[self._few[0]].size
        long_side = round(side * max(image) / min(image))
        # Where max_size binds, the long side is the whole number. People choose round numbers, so those come first.
        bound = [before.with_limits(self._unbound_min_size(each), each) for each in range(long_side - 2, long_side + 3)]
        nearby = [*map(self._sized, sorted(range(side - 2, side + 3), key=_roughness)), *bound]
        nearest = sorted(nearby, key=lambda each: self._distances(each, self._few))[:3]
        self._offer((each for each in nearby if each in nearest), self._many, gain=0.9)

    def _descend(
        self,
        side: int,
        settings_at: Callable[[int], Settings],
        images: Sequence[int],
        first_step: int = 0,
        smallest: int = _SMALLEST_SIZE,
    ) -> int:
        """The nearest side, by steps that halve down to one pixel. The first is an eighth of the side, unless given."""
        step = first_step or max(side // 8, 1)
        while step:
            sides = [side, max(side - step, smallest), min(side + step, 2 * UNRESIZED_LIMIT)]
            nearest = min(sides, key=lambda each: self._distances(settings_at(each), images))
            if nearest == side:
                step //= 2
            side = nearest
        return side

    def _sized(self, min_size: int) -> Settings:
        """With a max_size that binds on none of these images: the first config's, or torchvision's proportion."""
        needed = math.ceil(min_size * max(self._elongations)) + 1
        own = self._start.inputs.resize
        keeps_own = not own.keeps_size and own.max_size >= needed
        return self.best.with_limits(min_size, own.max_size if keeps_own else max(needed, min_size * 5 // 3))

    def _unbound_min_size(self, max_size: int) -> int:
        """One that leaves the scale to max_size."""
        own = self._start.inputs.resize.min_size
        return own if own * self._elongations[self._few[0]] > max_size else max_size

    def _max_size(self) -> None:
        """Only an image longer than the others can show it."""
        resize = self.best.inputs.resize
        longest = [self._longest]
        if resize.keeps_size or resize.fixed_size or self._longest in self._many:
            return
        if self._distances(self.best, longest) <= 2 * self._distances(self.best, self._few):
            return
        solved = self.best
        unbound = math.ceil(resize.min_size * self._elongations[self._longest])
        coarse = np.linspace(resize.min_size * self._elongations[self._few[0]], unbound, 6).round().astype(int).tolist()

        def limited(max_size: int) -> Settings:
            return solved.with_limits(resize.min_size, max_size)

        first = min(coarse, key=lambda each: self._distances(limited(each), longest))
        self._offer([limited(self._descend(first, limited, longest))], longest, gain=0.5)

    def _square(self) -> None:
        """Many data loaders stretch every image to a square."""
        resize = self.best.inputs.resize
        area = math.prod(resize.resized(self._distances.examples[self._few[0]].size))
        squares = [
            resize.model_copy(update={"fixed_size": (side, side), "keeps_size": False})
            for side in _SQUARE_SIDES
            if 0.4 < side * side / area < 2.5
        ]
        self._offer([self.best.with_inputs(resize=each) for each in squares], self._few, gain=0.5)

    # Pixels

    def _usual_pixels(self) -> bool:
        return self._offer(self._with_usual_pixels(self.best, colours="color" in self._adjustable), self._few)

    def _with_usual_pixels(self, settings: Settings, colours: bool) -> Iterator[Settings]:
        inputs = settings.inputs
        channels = len(inputs.mean)
        usual = [{"mean": inputs.mean, "std": inputs.std}, {"mean": (0.0,) * channels, "std": (1.0,) * channels}]
        if channels == 3:
            usual += [{"mean": IMAGENET_MEAN, "std": IMAGENET_STD}, normalised_twice(IMAGENET_MEAN, IMAGENET_STD)]
        usual.append({"mean": (0.5,) * channels, "std": (0.5,) * channels})
        yield from (settings.with_inputs(**each) for each in usual)
        for each in usual if colours and channels == 3 else ():
            yield settings.with_inputs(mean=each["mean"][::-1], std=each["std"][::-1], blue_first=not inputs.blue_first)

    def _any_pixels(self) -> None:
        """A mean and std of the user's own, such as their dataset's."""
        before = self.best

        def changed(change: PixelChange) -> Settings:
            mean, std = change.as_normalisation(list(before.inputs.mean), list(before.inputs.std))
            return before.with_inputs(mean=_rounded(mean, 5), std=_rounded(std, 5))

        def residuals(change: PixelChange) -> np.ndarray:
            return self._distances.residuals(changed(change), self._few)

        change, error_left = fit_pixels(residuals, len(before.inputs.mean), rounds=5)
        if error_left > _CLEAR_GAIN or (change.gain <= -1).any():
            return
        fitted = changed(change).inputs
        means = _as_people_write(fitted.mean, before.inputs.mean, 0.02)
        stds = _as_people_write(fitted.std, before.inputs.std, 0.04 * max(fitted.std))
        candidates = [before.with_inputs(mean=mean, std=std) for std, mean in product(stds, means) if all(std)]
        chosen = candidates[0]
        for candidate in candidates[1:]:  # more digits must earn their place
            if self._distances(chosen, self._few) <= EXACT and self.distance(chosen) <= EXACT:
                break
            if self._distances(candidate, self._few) < _CLEAR_GAIN * self._distances(chosen, self._few):
                chosen = candidate
        self._offer([chosen], self._many, gain=0.8)

    def _shift_mean(self) -> None:
        """A backbone hardly sees a shift of all channels alike, so the fit can leave one of a hundredth or two."""
        for _ in range(_MOST_SHIFTS):
            mean = np.array(self.best.inputs.mean)
            shifted = [self.best.with_inputs(mean=_rounded(mean + shift, 4)) for shift in (0.01, -0.01)]
            if not self._offer(shifted, self._many, gain=0.9) or self.is_exact:
                break

    def _eps(self) -> None:
        if "batch_norm_eps" in self._adjustable:
            self._offer([self.best.with_inputs(batch_norm_eps=eps) for eps in (0.0, 1e-5, 1e-3)], self._few, gain=0.7)

    # What comes after the backbone. These share one pass through it, so they are compared on more images.

    def _anchors(self) -> None:
        if "anchors" not in self._adjustable:
            return
        self._offer([self.best.with_anchors_scaled(scale) for scale in (*_USUAL_SCALES, *_ODD_SCALES)], self._many)
        levels = len(self.best.aspect_ratios)
        spreads = usual_ratios(len(self.best.aspect_ratios[0]))
        self._offer([replace(self.best, aspect_ratios=(each,) * levels) for each in spreads], self._many)

    def _each_anchor(self) -> None:
        """Sizes and ratios that follow no pattern."""
        if "anchors" not in self._adjustable:
            return
        for column in range(len(self.best.aspect_ratios[0])):
            own = self.best.aspect_ratios[0][column]
            nearby = [each for each in _NICE_RATIOS if 0.45 < each / own < 2.2]
            self._offer([_with_ratio(self.best, column, each) for each in nearby], self._many)
        for size in sorted({size for level in self.best.anchor_sizes for size in level}):
            before = self.best

            def resized(new: int, before: Settings = before, size: float = size) -> Settings:
                sizes = tuple(tuple(new if each == size else each for each in level) for level in before.anchor_sizes)
                return replace(before, anchor_sizes=sizes)

            nearest = self._descend(round(size), resized, self._few, smallest=2)
            self._offer([resized(each) for each in sorted(range(nearest - 1, nearest + 2), key=_roughness)], self._many)

    def _exact_pooling(self) -> None:
        """Where that is all that differs, it saves the search for the size. At a wrong size it would mislead it."""
        before = self.best
        self._pooling()
        if not self.is_exact:
            self.best = before

    def _pooling(self) -> None:
        if "pooled_levels" in self._adjustable:
            names = self._level_names
            runs = [names[first:last] for first in range(len(names)) for last in range(first + 1, len(names) + 1)]
            self._offer([replace(self.best, pooled=tuple(each)) for each in runs], self._many)
        if "sampling_ratio" in self._adjustable:
            self._offer([replace(self.best, sampling_ratio=each) for each in (2, 0, 1, 4)], self._many)
        self._offer([replace(self.best, rpn_nms_thresh=each) for each in (0.7, 0.5, 0.6, 0.8, 0.9)], self._many, 0.6)


def _enough(order: list[int], counts: list[int], wanted: int) -> list[int]:
    """The first images, until they have that many targets."""
    totals = np.cumsum([counts[index] for index in order])
    return order[: int(np.searchsorted(totals, wanted)) + 1]


def _roughness(number: int) -> int:
    return next((place for place, unit in enumerate((100, 32, 50, 16, 10, 8, 5, 4, 2)) if number % unit == 0), 9)


def _rounded(values: Iterable[float], digits: int) -> tuple[float, ...]:
    return tuple(round(float(each), digits) for each in values)


def _as_people_write(fitted: tuple[float, ...], own: tuple[float, ...], reach: float) -> list[tuple[float, ...]]:
    """Values near the fitted ones, the plainest first."""
    hundredths = 100 * float(np.mean(fitted))
    same_for_all = [(nearest(hundredths) / 100,) * len(fitted) for nearest in (round, math.floor, math.ceil)]
    plain = [own, *same_for_all, _rounded(fitted, 2), _rounded(fitted, 3)]
    near = [each for each in plain if np.abs(np.subtract(each, fitted)).max() <= reach]
    return list(dict.fromkeys([*near, _rounded(fitted, 4)]))


def _with_ratio(settings: Settings, column: int, ratio: float) -> Settings:
    ratios = tuple((*level[:column], ratio, *level[column + 1 :]) for level in settings.aspect_ratios)
    return replace(settings, aspect_ratios=ratios)

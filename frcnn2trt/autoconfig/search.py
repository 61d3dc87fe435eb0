"""Finding the anchors' scale and the resize limits from unlabelled images, and more from labelled ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from frcnn2trt.autoconfig.fit import Consistency, Fit, Guess

Limits = tuple[int, int] | None

_USUAL_LIMITS: tuple[Limits, ...] = ((800, 1333), (320, 640), None)  # stock, MobileNet's, no resizing
_COARSE_SIZES = (160, 512)
_FINE_SIZES = (96, 128, 192, 224, 256, 300, 384, 416, 600, 640, 1024, 1280)
_USUAL_SCALES = (1, 0.5, 2, 0.25, 4, 0.125)
_ODD_SCALES = (0.375, 0.625, 0.75, 1.25, 1.5)
_LARGEST_UNRESIZED = 2048
_ANCHOR_GAIN = 1.15  # in the mean consistency
_CLEAR_SHORTFALL = 1.5  # as a multiple of the best size's
_SAME_SHORTFALL = 1.2
_MOST_SHORTFALL = 0.4  # with more, the model sees nothing that it knows in these images
_MAP_GAIN = 0.03  # a few images cannot show less


@dataclass(frozen=True)
class Conclusion:
    guess: Guess
    clear: frozenset[str] = field(default_factory=frozenset)  # the fields of it that the images bear out
    rival: Guess | None = None  # it fits clearly better, but so do others, so it refutes `guess` and cannot replace it


def search_unlabelled(fit: Fit, start: Guess) -> Conclusion:
    """It keeps `start`'s value wherever the images do not clearly prefer another."""
    tried: dict[Limits, Guess] = {}

    def best_of(candidates: Sequence[Limits]) -> Guess:
        for limits in candidates:
            tried[limits] = _best_anchors(fit, replace(start, limits=limits))
        return min(tried.values(), key=lambda guess: fit.consistency(guess).shortfall.mean())

    unresized_fits = max(max(image.shape[1:]) for image in fit.images) <= _LARGEST_UNRESIZED
    usual = [start.limits, *(each for each in _USUAL_LIMITS if each or unresized_fits)]
    best = best_of([start.limits] if fit.has_fixed_size else [*usual, *map(_limits_from, _COARSE_SIZES)])
    if not fit.has_fixed_size:
        side = best.limits[0] if best.limits else min(fit.images[0].shape[1:])
        best = best_of([_limits_from(size) for size in _FINE_SIZES if 0.6 <= size / side <= 1.6])
    shortfall = {limits: fit.consistency(guess).shortfall for limits, guess in tried.items()}
    least = shortfall[best.limits]
    if least.mean() > _MOST_SHORTFALL:
        return Conclusion(start)
    if _clearly_more(shortfall[start.limits], least, _CLEAR_SHORTFALL):
        chosen = next((tried[each] for each in usual if shortfall[each].mean() <= _SAME_SHORTFALL * least.mean()), best)
    else:
        chosen = tried[start.limits]
    # A size is borne out if it fits, and the images would have shown a far smaller and a far larger one.
    extremes = sorted(filter(None, tried))
    fits = shortfall[chosen.limits].mean() <= _SAME_SHORTFALL * least.mean()
    peaked = fits and all(
        _clearly_more(shortfall[each], least, _SAME_SHORTFALL) for each in extremes[:1] + extremes[-1:]
    )
    own, *neighbours = fit.consistencies([chosen, chosen.scaled(0.5), chosen.scaled(2)])
    # A trained model's anchors peak sharply. On a plateau, which scale comes first is chance.
    if chosen.sizes != start.sizes and any(own.mean.mean() <= _ANCHOR_GAIN * each.mean.mean() for each in neighbours):
        return Conclusion(start, rival=chosen)
    clear = {
        "limits": chosen.limits != start.limits or peaked,
        "sizes": all(_clearly_more(own.mean, each.mean, _ANCHOR_GAIN) for each in neighbours),
    }
    return Conclusion(chosen, frozenset(name for name, is_clear in clear.items() if is_clear))


def looks_wrong(fit: Fit, guess: Guess, thorough: bool) -> bool:
    """A quick look at the nearest other guesses. Unless `thorough`, a size past torchvision's own is not tried."""
    sizes = []
    if not fit.has_fixed_size:
        side = guess.limits[0] if guess.limits else min(fit.images[0].shape[1:])
        sizes = [round(side * factor) for factor in (0.6, 1.4) if thorough or factor < 1 or side < 800]
    own, *others = fit.consistencies([guess, *map(guess.scaled, (0.5, 0.75, 1.5, 2))])
    if any(each.mean.mean() > _ANCHOR_GAIN * own.mean.mean() for each in others):
        return True
    resized = fit.consistencies([replace(guess, limits=_limits_from(size)) for size in sizes])
    return any(own.shortfall.mean() > _SAME_SHORTFALL * each.shortfall.mean() for each in resized)


def search_labelled(fit: Fit, start: Guess, score: Callable[[Sequence[Guess]], list[float]]) -> Conclusion:
    """`score` gives each guess's mAP. One setting at a time moves, and only for a clear gain."""

    def search_from(first: Guess) -> Conclusion:
        conclusion = search_unlabelled(fit, first)
        if conclusion.rival is None:
            return conclusion
        own, baselines = score([conclusion.guess, conclusion.rival])
        return Conclusion(conclusion.rival) if baselines > own + _MAP_GAIN else conclusion

    found = search_from(start)
    guess = found.guess
    clear = set(found.clear)

    def settle(names: tuple[str, ...], alternatives: list[Guess]) -> bool:
        nonlocal guess
        options = list(dict.fromkeys([guess, *alternatives]))
        scores = dict(zip(options, score(options), strict=True))
        best = max(options, key=scores.__getitem__)
        before = guess
        guess = best if scores[best] > scores[guess] + _MAP_GAIN else guess
        for name in names:
            baselines = [value for each, value in scores.items() if getattr(each, name) != getattr(guess, name)]
            if getattr(guess, name) != getattr(before, name) or (
                baselines and scores[guess] > max(baselines) + _MAP_GAIN
            ):
                clear.add(name)
        return guess != before

    colours = (False, True) if len(fit.images[0]) >= 3 else (False,)
    loaders = [replace(guess, normalisations=count, bgr=bgr) for count in (1, 0, 2) for bgr in colours]
    if settle(("normalisations", "bgr"), loaders):  # the first search saw the wrong pixels
        again = search_from(replace(guess, sizes=start.sizes, limits=start.limits))
        guess = again.guess
        clear = clear - found.clear | again.clear
    if guess.eps is not None:
        settle(("eps",), [replace(guess, eps=eps) for eps in (0.0, 1e-5, 1e-3)])
    settle(
        ("ratios",), [replace(guess, ratios=(each,) * len(guess.ratios)) for each in usual_ratios(len(guess.ratios[0]))]
    )
    if not fit.has_fixed_size:
        side = guess.limits[0] if guess.limits else min(fit.images[0].shape[1:])
        nearby = [size for size in sorted([*_COARSE_SIZES, *_FINE_SIZES, 320, 800]) if 0.6 <= size / side <= 1.6]
        settle(("limits",), [replace(guess, limits=_limits_from(size)) for size in nearby])
    settle(("sizes",), [guess.scaled(factor) for factor in (0.5, 0.75, 1.5, 2)])
    return Conclusion(guess, frozenset(clear))


def _best_anchors(fit: Fit, guess: Guess) -> Guess:
    """The given ones unless a power of two is clearly better, and that unless an odd factor is."""
    options = {scale: guess.scaled(scale) for scale in (*_USUAL_SCALES, *_ODD_SCALES)}
    found: dict[float, Consistency] = dict(zip(options, fit.consistencies(list(options.values())), strict=True))
    chosen: float = 1
    for scales in (_USUAL_SCALES, _ODD_SCALES):
        best = max(scales, key=lambda scale: found[scale].mean.mean())
        chosen = best if _clearly_more(found[best].mean, found[chosen].mean, _ANCHOR_GAIN) else chosen
    return options[chosen]


def _clearly_more(first: np.ndarray, second: np.ndarray, factor: float) -> bool:
    """By that factor on average, and by more than the images differ among themselves. One image needs twice it."""
    gaps = first - second
    if len(gaps) == 1:
        return bool(first[0] > 2 * factor * second[0])
    return bool(first.mean() > factor * second.mean() and gaps.mean() > 2 * gaps.std(ddof=1) / math.sqrt(len(gaps)))


def _limits_from(min_size: int) -> tuple[int, int]:
    """Images show `max_size` only where it binds, so it keeps torchvision's proportion."""
    return next((each for each in _USUAL_LIMITS if each and each[0] == min_size), (min_size, min_size * 5 // 3))


def usual_ratios(count: int) -> list[tuple[float, ...]]:
    """Even spreads, narrow and wide, around square, tall and flat shapes, and one in falling order."""
    spreads = [(2, 1), (4 / 3, 1), (3, 1), (4, 1), (2, 2), (2, 0.5), (0.5, 1)]
    return [tuple(round(mid * step ** (index - (count - 1) / 2), 2) for index in range(count)) for step, mid in spreads]

"""A guess, as the values of config keys under `model`."""

from typing import Any

from frcnn2trt.model.fit import Guess

# The keys that each field of a guess speaks for.
KEYS = {
    "sizes": ("anchors.sizes",),
    "ratios": ("anchors.aspect_ratios",),
    "limits": ("options.min_size", "resize"),  # no picture shows max_size unless it binds
    "normalisations": ("options.image_mean", "options.image_std", "loader_normalize"),
    "bgr": ("color",),
    "eps": ("batch_norm_eps",),
}


def changed_values(start: Guess, guess: Guess, mean: list[float], std: list[float]) -> dict[str, Any]:
    """What to set so that a model which is `start`, and has this mean and std, becomes `guess`."""
    values: dict[str, Any] = {}
    if guess.sizes != start.sizes or guess.ratios != start.ratios:
        values |= anchor_values(guess)
    if guess.limits != start.limits:
        values |= {"resize": bool(guess.limits)} if None in (guess.limits, start.limits) else {}
        values |= dict(zip(("options.min_size", "options.max_size"), guess.limits or (), strict=False))
    if guess.normalisations == 0:
        values |= {"options.image_mean": [0.0], "options.image_std": [1.0]}
    elif guess.normalisations == 2:
        values["loader_normalize"] = {"mean": mean, "std": std}
    if guess.bgr:
        values["color"] = "bgr"
    return values | ({"batch_norm_eps": guess.eps} if guess.eps != start.eps else {})


def anchor_values(guess: Guess) -> dict[str, Any]:
    ratios = [list(level) for level in guess.ratios]
    return {
        "anchors.sizes": [[int(size) if size == int(size) else size for size in level] for level in guess.sizes],
        "anchors.aspect_ratios": ratios[0] if len(set(guess.ratios)) == 1 else ratios,
    }

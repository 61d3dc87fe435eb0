"""Class names. Label 0 is the background."""

from collections.abc import Sequence

from frcnn2trt.base.errors import InputError

BACKGROUND = "__background__"


def class_names(given: Sequence[str] | None, count: int) -> list[str]:
    if given is None:
        return [BACKGROUND, *(f"class_{label}" for label in range(1, count))]
    if len(given) != count:
        hint = f"Put {BACKGROUND} first." if len(given) + 1 == count else "List one name for each."
        raise InputError(f"model.classes has {len(given)} names, but the model has {count} with background. {hint}")
    return list(given)


def are_named(classes: Sequence[str]) -> bool:
    """False for the numbered names that a model without any is given."""
    return list(classes) != class_names(None, len(classes))

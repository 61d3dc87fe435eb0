"""Checking what a caller passes: NumPy frames [H,W,C] or tensors [C,H,W], and score thresholds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from frcnn2trt.base.errors import InputError, suggest
from frcnn2trt.runtime.tensors import is_tensor
from frcnn2trt.spec.kinds.kind import Detections, select
from frcnn2trt.spec.sizes import Size

_BRIGHTEST_SCALED = 16  # far past 0..1 and any normalised picture, and far below 255
_SAMPLE_STEP = 8


def checked_images(images: Iterable[Any], channels: int | None = None) -> Iterator[Any]:
    if isinstance(images, np.ndarray) and images.ndim < 4:
        raise InputError(f"Expected a list of frames, got one array of {list(images.shape)}. Pass [frame].")
    if isinstance(images, str | bytes) or not isinstance(images, Iterable):
        raise InputError(f"Expected a list of frames or tensors, got a {type(images).__name__}.")
    # A generator may fill one buffer again and again, as a camera does, before we have read it.
    held = isinstance(images, Sequence | np.ndarray) or is_tensor(images)
    for image in images:
        if is_tensor(image):
            yield _checked_tensor(image if held else image.clone(), channels)
        else:
            frame = _checked_frame(image, channels)
            yield frame if held else frame.copy()


def image_size(image: Any) -> Size:
    height, width = image.shape[1:] if is_tensor(image) else image.shape[:2]
    return height, width


def looks_unscaled(image: Any) -> bool:
    """Whether these are floats in 0..255. A sparse sample is enough to tell."""
    if is_tensor(image):
        return bool(image[:, ::_SAMPLE_STEP, ::_SAMPLE_STEP].max() > _BRIGHTEST_SCALED)
    return image.dtype != np.uint8 and bool(image[::_SAMPLE_STEP, ::_SAMPLE_STEP].max() > _BRIGHTEST_SCALED)


def _checked_tensor(image: Any, channels: int | None) -> Any:
    if image.ndim != 3 or not image.numel() or len(image) != (channels or len(image)):
        raise InputError(f"Expected a list of [{channels or 'C'},H,W] tensors, got one of {list(image.shape)}.")
    if not image.is_floating_point():
        raise InputError(f"Expected floats in 0..1, got {image.dtype}. Divide the image by 255.")
    return image


def _checked_frame(image: Any, channels: int | None) -> np.ndarray:
    if not isinstance(image, np.ndarray):
        hint = "cv2.imread gives that for a file that it cannot read" if image is None else "Use numpy.asarray"
        raise InputError(f"Expected NumPy frames or tensors, got a {type(image).__name__} among them. {hint}.")
    frame = image[..., None] if image.ndim == 2 else image
    if frame.ndim != 3 or not frame.size or frame.shape[2] != (channels or frame.shape[2]):
        raise InputError(f"Expected NumPy frames of [H,W,{channels or 'C'}], got one of {list(image.shape)}.")
    if frame.dtype != np.uint8 and frame.dtype.kind != "f":
        raise InputError(
            f"Expected frames of uint8, or of floats in 0..1, got {frame.dtype}. Scale it to one of those."
        )
    return frame if frame.dtype == np.uint8 else frame.astype(np.float32, copy=False)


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

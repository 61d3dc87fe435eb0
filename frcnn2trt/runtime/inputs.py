"""Checking what a caller passes: frames [H,W,C] from NumPy or by DLPack, tensors [C,H,W], and score thresholds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from numbers import Real
from typing import Any

import numpy as np

from frcnn2trt.base.errors import InputError, suggest
from frcnn2trt.runtime.tensors import GpuFrame, as_gpu_frame, from_dlpack, is_tensor
from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.kinds.kind import Detections, select
from frcnn2trt.spec.sizes import Size

MinScore = float | Mapping[str, float]

_BRIGHTEST_SCALED = 16  # far past 0..1 and any normalised image, and far below 255
_SAMPLE_STEP = 8


def checked_images(images: Iterable[Any], channels: int | None = None) -> Iterator[Any]:
    """Each one comes out as a NumPy frame, a GpuFrame or a tensor."""
    is_array = hasattr(images, "__dlpack__")
    if is_array and not is_tensor(images):
        array = images if isinstance(images, np.ndarray) else from_dlpack(images)
        if len(array.shape) < 4:
            raise InputError(f"Expected a list of frames, got one array of {list(array.shape)}. Pass [frame].")
        images = [array[index] for index in range(array.shape[0])]
    if isinstance(images, str | bytes) or not isinstance(images, Iterable):
        raise InputError(f"Expected a list of frames or tensors, got a {type(images).__name__}.")
    # A generator may fill one buffer again and again, as a camera does, before we have read it.
    must_copy = not (is_array or isinstance(images, Sequence))
    return (_checked(image, channels, must_copy) for image in images)


def image_size(image: Any) -> Size:
    height, width = image.shape[1:] if is_tensor(image) else image.shape[:2]
    return height, width


def looks_unscaled(frame: np.ndarray | GpuFrame) -> bool:
    """Whether these are floats in 0..255. A sparse sample is enough to tell."""
    array = frame.array if isinstance(frame, GpuFrame) else frame
    if not _is_float(array):
        return False
    with frame.array.device if isinstance(frame, GpuFrame) else nullcontext():  # CuPy works on the current GPU
        return bool(array[::_SAMPLE_STEP, ::_SAMPLE_STEP].max() > _BRIGHTEST_SCALED)


def thresholds_by_label(min_score: MinScore, contract: Contract) -> np.ndarray:
    """Classes that a mapping does not name keep every detection."""
    named = min_score if isinstance(min_score, Mapping) else dict.fromkeys(contract.classes, min_score)
    for name, score in named.items():
        if name not in contract.classes:
            hint = suggest(str(name), contract.names_by_label.values())
            raise InputError(f"The model has no class {name!r} to give a score for. {hint}")
        if not isinstance(score, Real) or not 0 <= float(score) <= 1:
            raise InputError(f"A minimum score is a number from 0 to 1, not {score!r}.")
    return np.array([named.get(name, 0) for name in contract.classes], np.float32)


def above(found: Detections, thresholds: np.ndarray) -> Detections:
    return select(found, found["scores"] >= thresholds[found["labels"]])


def _checked(image: Any, channels: int | None, must_copy: bool) -> Any:
    if is_tensor(image):
        _check_tensor(image, channels)
        return as_gpu_frame(image).copy().array.permute(2, 0, 1) if must_copy else image
    if not isinstance(image, np.ndarray | GpuFrame):
        if not hasattr(image, "__dlpack__"):
            hint = "cv2.imread gives that for a file that it cannot read" if image is None else "Use numpy.asarray"
            raise InputError(f"Expected NumPy frames or tensors, got a {type(image).__name__} among them. {hint}.")
        image = _channels_last(from_dlpack(image), channels)
    frame = _checked_frame(image, channels)
    return frame.copy() if must_copy else frame


def _check_tensor(image: Any, channels: int | None) -> None:
    if image.ndim != 3 or not image.numel() or len(image) != (channels or len(image)):
        fix = ""
        if image.ndim == 3 and image.shape[2] == channels:
            fix = " Put the channels first: image.permute(2, 0, 1)."
        elif image.ndim == 3 and (len(image), channels) == (1, 3):
            fix = " The model takes 3 channels, so repeat the grey one: image.expand(3, -1, -1)."
        raise InputError(f"Expected a list of [{channels or 'C'},H,W] tensors, got one of {list(image.shape)}.{fix}")
    _check_type(image)


def _channels_last(frame: np.ndarray | GpuFrame, channels: int | None) -> np.ndarray | GpuFrame:
    """Hardware decoders give planes as often as interleaved pixels."""
    if len(frame.shape) != 3 or frame.shape[0] != channels or frame.shape[2] == channels:
        return frame
    if isinstance(frame, GpuFrame):
        return GpuFrame(frame.library.moveaxis(frame.array, 0, 2), frame.library)
    return np.moveaxis(frame, 0, 2)


def _checked_frame(image: np.ndarray | GpuFrame, channels: int | None) -> np.ndarray | GpuFrame:
    frame = image[..., None] if len(image.shape) == 2 else image
    shape = frame.shape
    if len(shape) != 3 or 0 in shape or shape[2] != (channels or shape[2]):
        is_grey = (shape[2:], channels) == ((1,), 3)
        fix = " The model takes 3 channels, so repeat the grey one: numpy.dstack([frame] * 3)." if is_grey else ""
        raise InputError(f"Expected NumPy frames of [H,W,{channels or 'C'}], got one of {list(image.shape)}.{fix}")
    if isinstance(frame, GpuFrame):
        _check_type(frame.array)
        return frame
    _check_type(frame)
    return frame if frame.dtype == np.uint8 else frame.astype(np.float32, copy=False)


def _check_type(array: Any) -> None:
    if not (_is_float(array) or str(array.dtype).endswith("uint8")):
        raise InputError(
            f"Expected images of uint8, or of floats in 0..1, got {array.dtype}. Scale it to one of those."
        )


def _is_float(array: Any) -> bool:
    return array.is_floating_point() if is_tensor(array) else array.dtype.kind == "f"

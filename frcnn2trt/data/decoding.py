"""One image file, as people really have them, as a frame [H,W,C]: uint8, or float32 in the model's range."""

import io
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from frcnn2trt.base.errors import InputError, describe
from frcnn2trt.spec.contract import Pixels

MAX_PIXELS = 80_000_000
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_DARK_16_BIT = 2**12  # a picture that stays below this is more likely 10- or 12-bit data
_SUBFILE_TYPE, _REDUCED_OR_MASK = 254, 0b101


def read_image(path: Path, pixels: Pixels) -> np.ndarray:
    """Upright, as a viewer shows it. Alpha is dropped unless the model has two or four channels."""
    return _decode(path, path.suffix.lower(), pixels, str(path))


def decode_image(data: bytes, pixels: Pixels, name: str) -> np.ndarray:
    """A JPEG or PNG that a stranger may have sent, so no other decoder sees it."""
    return _decode(io.BytesIO(data), "", pixels, name, ["JPEG", "PNG"])


def picture_size(path: Path) -> tuple[int, int]:
    """The height and width that `read_image` gives, from the file's header."""
    try:
        if path.suffix.lower() == ".npy":
            shape = np.load(path, mmap_mode="r").shape
            return shape[1:] if len(shape) == 3 and shape[0] < shape[2] else shape[:2]
        with Image.open(path) as image:
            turned = image.format != "TIFF" and image.getexif().get(0x0112, 1) in (5, 6, 7, 8)
            return (image.width, image.height) if turned else (image.height, image.width)
    except Exception as error:
        raise InputError(f"Cannot read the image {path} ({describe(error)}). Replace or remove it.") from error


def _decode(file: Any, suffix: str, pixels: Pixels, name: str, formats: list[str] | None = None) -> np.ndarray:
    try:
        if suffix == ".npy":
            samples = _channels_last(np.load(file, mmap_mode="r"), pixels.channels, name)
        elif suffix in (".tif", ".tiff") and pixels.channels not in (1, 3):
            samples = _bands(file, pixels.channels, name)
        else:
            samples = _picture(file, pixels.channels, name, formats)
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"Cannot read the image {name}: it is no {' or '.join(formats or ['image'])} file.") from error
    except Exception as error:  # each decoder has exceptions of its own for a damaged file
        raise InputError(f"Cannot read the image {name} ({describe(error)}). Replace or remove it.") from error
    return _in_range(samples, pixels, name)


def _picture(file: Any, channels: int, name: str, formats: list[str] | None) -> np.ndarray:
    with Image.open(file, formats=formats) as image:
        _check_size(image.width * image.height, name)
        if (pages := _page_count(image)) > 1:
            raise InputError(f"{name} has {pages} pages or frames. Save each as a file of its own.")
        if channels not in (1, 3) and image.mode != _MODES.get(channels):
            raise InputError(
                f"The model takes {channels} channels, but {name} is {image.mode}. Give RGBA for four, "
                "or a TIFF or .npy file with that many bands."
            )
        is_deep_grey = image.mode.startswith(("I", "F"))
        if not is_deep_grey and image.tile and ";16" in str(image.tile[0][3]):
            return _deep_colour(file.read_bytes() if isinstance(file, Path) else file.getvalue(), channels)
        upright = ImageOps.exif_transpose(image)
    if is_deep_grey:  # Pillow's own conversion would clip these at 255
        return np.repeat(np.asarray(upright)[..., None], channels, axis=2)
    upright = upright.convert("RGBA") if upright.mode == "P" else upright
    return np.atleast_3d(np.array(upright.convert(_MODES[channels])))


def _page_count(image: Image.Image) -> int:
    """Previews do not count: those in a phone's JPEG, and a TIFF's overviews and masks."""
    if image.format != "TIFF":
        return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    types = [vars(page)["tag_v2"].get(_SUBFILE_TYPE, 0) for page in ImageSequence.Iterator(image)]
    image.seek(0)
    return sum(not each & _REDUCED_OR_MASK for each in types)


def _deep_colour(data: bytes, channels: int) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour."""
    mode = {1: cv2.IMREAD_ANYDEPTH, 3: cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR}.get(channels, cv2.IMREAD_UNCHANGED)
    samples = cv2.imdecode(np.frombuffer(data, np.uint8), mode)
    if samples is None:
        raise ValueError("its 16-bit data is damaged")
    return np.atleast_3d(samples)[..., {1: [0], 2: [0, 3], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[channels]]


def _bands(path: Path, channels: int, name: str) -> np.ndarray:
    """Bands may be interleaved, planes, or a page each."""
    with tifffile.TiffFile(path) as tiff:
        _check_size(tiff.series[0].size // channels, name)
        pages = list(tiff.series) if len(tiff.series) == channels else []
        samples = np.stack([page.asarray() for page in pages], axis=2) if pages else tiff.series[0].asarray()
    return _channels_last(samples, channels, name)


def _channels_last(samples: np.ndarray, channels: int, name: str) -> np.ndarray:
    samples = np.atleast_3d(samples)
    _check_size(samples.size // channels, name)
    if samples.ndim != 3 or not samples.size or channels not in (samples.shape[0], samples.shape[2]):
        raise InputError(f"The model takes {channels} channels, but {name} is {list(samples.shape)}.")
    return np.array(samples if samples.shape[2] == channels else samples.transpose(1, 2, 0), order="C")


def _check_size(count: int, name: str) -> None:
    if count > MAX_PIXELS:
        raise InputError(f"The image {name} is over the limit of {MAX_PIXELS:,} pixels. Scale it down or cut it up.")


def _in_range(samples: np.ndarray, pixels: Pixels, name: str) -> np.ndarray:
    if samples.dtype == np.uint8:
        return samples
    values = samples.astype(np.float32)
    if not np.isfinite(values).all():
        raise InputError(f"{name} holds NaN or infinity. Fill those pixels as your training did.")
    if pixels.raw:
        return values
    is_float, low, high = samples.dtype.kind == "f", values.min(), values.max()
    white = 1 if is_float else 2 ** (pixels.bit_depth or 16) - 1
    if low < 0 or high > white:
        fix = "Scale it as your training did" if is_float or low < 0 else "Raise input.bit_depth"
        raise InputError(f"{name} has values from {low:g} to {high:g}, outside 0 to {white}. {fix}.")
    if not is_float and pixels.bit_depth is None and 0 < high < _DARK_16_BIT:
        raise InputError(
            f"{name} is stored with 16 bits but reaches only {high:g}, so it would read as black. Set input.bit_depth "
            "(for predict, --bit-depth) to 10 or 12 if that is what your camera gives, or to 16 if it is that dark."
        )
    return values / np.float32(white)

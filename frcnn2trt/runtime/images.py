"""Image files as people really have them, read one at a time into 0..1 CHW tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from frcnn2trt.errors import InputError, describe, first_few
from frcnn2trt.samples import draw_shapes

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".avif")
MAX_PIXELS = 80_000_000
BUILT_IN_COUNT = 5


class Picture(NamedTuple):
    name: str
    pixels: Tensor


@dataclass(frozen=True)
class ImageFiles:
    paths: list[Path]
    skipped: list[str]

    @property
    def notes(self) -> list[str]:
        return [f"Skipped what is not an image file: {first_few(self.skipped, 3)}."] if self.skipped else []

    def read(self, channels: int) -> Iterator[Picture]:
        return (Picture(path.name, read_image(path, channels)) for path in self.paths)


def find_images(path: Path) -> ImageFiles:
    """One file, or the images directly inside a folder, by name."""
    if path.is_file():
        return ImageFiles([path], [])
    try:
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise InputError(f"Cannot read images from {path}: {error.strerror}. Give an image or a folder.") from error
    paths = [entry for entry in entries if entry.suffix.lower() in SUFFIXES and not entry.is_dir()]
    if not paths:
        raise InputError(f"{path} has no images ({' '.join(SUFFIXES)}). Folders inside it are not searched.")
    chosen = set(paths)
    return ImageFiles(paths, [entry.name for entry in entries if entry not in chosen])


def read_image(path: Path, channels: int = 3) -> Tensor:
    """Upright, as a viewer shows it. Alpha is dropped unless the model has four channels."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{path} is over the limit of {MAX_PIXELS:,} pixels. Scale it down or cut it up.")
            return _to_tensor(ImageOps.exif_transpose(image), channels, str(path))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path} ({describe(error)}). Replace or remove it.") from error


def built_in_pictures(size: tuple[int, int] | None, channels: int, count: int = BUILT_IN_COUNT) -> Iterator[Picture]:
    """Generated shapes. With no size given they alternate between landscape and portrait."""
    for seed in range(count):
        picture = draw_shapes(seed, *(size or ((480, 640), (600, 400))[seed % 2]))[0]
        if channels == 4:
            picture.putalpha(picture.convert("L"))
        yield Picture(f"built-in {seed + 1}", _to_tensor(picture, channels, "a built-in picture"))


def to_pil(pixels: Tensor) -> Image.Image:
    """For showing: RGB from any number of channels."""
    shown = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
    return Image.fromarray((shown * 255).round().byte().permute(1, 2, 0).numpy())


def _to_tensor(image: Image.Image, channels: int, name: str) -> Tensor:
    if channels not in (1, 3) and image.mode != {2: "LA", 4: "RGBA"}.get(channels):
        raise InputError(f"The model takes {channels} channels, but {name} is {image.mode}. Four are read as RGBA.")
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        white = 1.0 if image.mode == "F" else 65535.0
        grey = torch.from_numpy(np.asarray(image, dtype=np.float32) / white)
        if not (grey.min() >= 0 and grey.max() <= 1):
            raise InputError(f"{name} has values outside 0 to {white:g}. Save it with 8 or 16 bits per channel.")
        return grey.expand(channels, -1, -1).contiguous()
    if image.mode == "P":
        image = image.convert("RGBA")
    array = np.atleast_3d(np.array(image.convert({1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}[channels])))
    return torch.from_numpy(array).permute(2, 0, 1).contiguous().float() / 255

"""Detections drawn on their picture."""

import functools
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.kinds.kind import Detections, select

_GOLDEN_ANGLE = 137.5  # keeps neighbouring labels' hues apart
# Pillow's own font has little beyond ASCII. These are looked for among the system's, in this order.
_WIDER_FONTS = ("DejaVuSans.ttf", "arial.ttf", "Arial Unicode.ttf", "NotoSansCJK-Regular.ttc", "msyh.ttc")
_NO_SUCH_CHARACTER = "\U0010ffff"


def to_pil(frame: np.ndarray) -> Image.Image:
    """For showing: RGB from any number of channels and any range."""
    shown = frame[..., :3] if frame.shape[2] >= 3 else frame[..., [0, 0, 0]]
    if shown.dtype != np.uint8:
        shown = np.rint(shown * (255 / max(shown.max(), 1))).clip(0, 255).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(shown))


def draw(frame: np.ndarray, found: Detections, contract: Contract) -> Image.Image:
    picture = to_pil(frame)
    rows = [select(found, index) for index in reversed(range(len(found["scores"])))]  # the best on top
    for one in rows:
        for kind in contract.kinds:
            kind.draw(picture, one, _colour(int(one["labels"])))
    for one in rows:
        _caption(picture, one, contract.classes)
    return picture


def numbered_classes(classes: list[str]) -> list[str]:
    """The names that no font here can draw, each with the number that stands for it."""
    return [f"#{label} is {name}" for label, name in enumerate(classes) if label and _font_for(name, 10) is None]


def _colour(label: int) -> tuple[int, ...]:
    return ImageColor.getrgb(f"hsl({label * _GOLDEN_ANGLE % 360:.0f}, 90%, 62%)")


def _caption(picture: Image.Image, one: Detections, classes: list[str]) -> None:
    label, size = int(one["labels"]), max(10, min(picture.size) // 36)
    name = " ".join(classes[label].split()) if _font_for(classes[label], size) else f"#{label}"
    font, caption = _font_for(name, size), f"{name} {float(one['scores']):.2f}"
    _, _, width, height = font.getbbox(caption)
    left, top = one["boxes"][:2].tolist()
    x, y = max(0, min(left, picture.width - width - 4)), max(0, top - height - 2)
    pen = ImageDraw.Draw(picture)
    pen.rectangle((x, y, x + width + 4, y + height + 2), fill=_colour(label))
    pen.text((x + 2, y), caption, fill="black", font=font)


@functools.lru_cache(1024)
def _font_for(text: str, size: int) -> Any:
    """The first font that has all its characters, if any has."""
    for name in (None, *_WIDER_FONTS):
        if font := _font(name, size):
            empty_box = bytes(font.getmask(_NO_SUCH_CHARACTER))
            if all(bytes(font.getmask(char)) != empty_box for char in "".join(text.split())):
                return font
    return None


@functools.lru_cache(64)
def _font(name: str | None, size: int) -> Any:
    try:
        return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
    except OSError:
        return None

"""Masks. The compact form, `box_masks` [N,M,M], holds each one's probabilities within its box."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as rle

from frcnn2trt.spec.kinds.boxes import sides
from frcnn2trt.spec.kinds.kind import Colour, Detections, Kind, Row

INSIDE = 0.5
_OPACITY = 110


class Patch(NamedTuple):
    """The part of a full-size mask that is not zero."""

    probabilities: np.ndarray
    top: int
    left: int

    def onto(self, canvas: np.ndarray) -> np.ndarray:
        height, width = self.probabilities.shape
        values = self.probabilities if canvas.dtype.kind == "f" else self.probabilities > INSIDE
        canvas[self.top : self.top + height, self.left : self.left + width] = values
        return canvas


@dataclass(frozen=True)
class Masks(Kind):
    size: tuple[int, int]
    name = "masks"

    @property
    def rows(self) -> list[Row]:
        return [Row("det_masks", "float32", self.size)]

    def decode(self, tensors: Mapping[str, np.ndarray]) -> Detections:
        return {"box_masks": tensors["det_masks"]}

    def errors(self, theirs: Detections, ours: Detections) -> np.ndarray:
        """The largest difference in probability."""
        return np.abs(theirs["box_masks"] - ours["box_masks"]).max(axis=(1, 2), initial=0)

    def draw(self, picture: Image.Image, one: Detections, colour: Colour) -> None:
        patch = patch_of(one["box_masks"], one["boxes"], (picture.height, picture.width))
        if patch.probabilities.size:
            stencil = Image.fromarray((patch.probabilities > INSIDE).astype(np.uint8) * _OPACITY)
            picture.paste(colour, (patch.left, patch.top), stencil)

    def coco(self, one: Detections, size: tuple[int, int]) -> dict[str, Any]:
        encoded = rle.encode(patch_of(one["box_masks"], one["boxes"], size).onto(np.zeros(size, np.uint8, order="F")))
        return {"segmentation": {"size": list(size), "counts": encoded["counts"].decode()}}


def paste_masks(box_masks: np.ndarray, boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """torchvision's full-size masks, float32 [N,1,H,W], from the compact ones and their boxes."""
    masks = np.zeros((len(boxes), 1, *size), np.float32)
    for canvas, box_mask, box in zip(masks, np.asarray(box_masks), np.asarray(boxes), strict=True):
        patch_of(box_mask, box, size).onto(canvas[0])
    return masks


def patch_of(box_mask: np.ndarray, box: np.ndarray, size: tuple[int, int]) -> Patch:
    """As torchvision does it: with a border of one zero cell, in a box grown to match and cut to whole pixels."""
    cells = box_mask.shape[-1]
    centre, half = (box[2:] + box[:2]) * np.float32(0.5), sides(box) * np.float32(0.5) * np.float32((cells + 2) / cells)
    (left, top), (right, bottom) = (centre - half).astype(int).tolist(), (centre + half).astype(int).tolist()
    whole = cv2.resize(np.pad(box_mask, 1), (max(right - left + 1, 1), max(bottom - top + 1, 1)))
    visible = whole[max(-top, 0) : max(size[0] - top, 0), max(-left, 0) : max(size[1] - left, 0)]
    return Patch(visible, max(top, 0), max(left, 0))

"""The size arithmetic of torchvision's transform. Sizes are height, width."""

import math
from typing import NamedTuple

from pydantic import BaseModel

from frcnn2trt.base.errors import InputError

SMALLEST_SIDE = 32

Size = tuple[int, int]


class Sizes(NamedTuple):
    min: Size
    opt: Size
    max: Size


class Resize(BaseModel, frozen=True):
    min_size: int
    max_size: int
    size_divisible: int
    fixed_size: Size | None
    keeps_size: bool = False  # then `max_size` is only the default limit of the engine's profile

    def resized(self, size: Size) -> Size:
        if self.keeps_size:
            return size
        if self.fixed_size:
            return self.fixed_size
        # torchvision floors a double, so a side of 539 scales to 799, not 800.
        scale = min(self.min_size / min(size), self.max_size / max(size))
        height, width = (math.floor(side * scale) for side in size)
        if not height or not width:
            raise InputError(f"An image of {size[0]}×{size[1]} is too thin: the model resizes it to nothing. Crop it.")
        return height, width

    def padded(self, size: Size) -> Size:
        height, width = (math.ceil(side / self.size_divisible) * self.size_divisible for side in size)
        return height, width

    @property
    def usual(self) -> Size:
        """What a 3:4 landscape picture becomes."""
        return self.resized((768, 1024) if self.keeps_size else (3, 4))

    def padded_range(self) -> Sizes:
        """Every padded size that a batch can have."""
        usual = self.padded(self.usual)
        if self.fixed_size:
            return Sizes(usual, usual, usual)
        smallest = min(SMALLEST_SIDE, *usual)
        return Sizes(self.padded((smallest, smallest)), usual, self.padded((self.max_size, self.max_size)))

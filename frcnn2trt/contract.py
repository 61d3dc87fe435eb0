"""A graph's inputs and outputs, declared once for the export, the engine's profile, the runners and Triton."""

import math
from typing import NamedTuple

from pydantic import BaseModel

from frcnn2trt.config import GraphForm, SizeRange
from frcnn2trt.errors import InputError

METADATA_KEY = "frcnn2trt"
SMALLEST_SIDE = 32

Shape = tuple[int, ...]
Profile = dict[str, tuple[Shape, Shape, Shape]]


class TensorSpec(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a name stands for a dynamic axis

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} [{','.join(map(str, self.shape))}]"


class Resize(BaseModel, frozen=True):
    """The size arithmetic of torchvision's transform. Sizes are height, width."""

    min_size: int
    max_size: int
    size_divisible: int
    fixed_size: tuple[int, int] | None

    def resized(self, size: tuple[int, int]) -> tuple[int, int]:
        if self.fixed_size:
            return self.fixed_size
        # torchvision floors a double, so a side of 539 scales to 799, not 800.
        scale = min(self.min_size / min(size), self.max_size / max(size))
        height, width = (math.floor(side * scale) for side in size)
        if not height or not width:
            raise InputError(f"An image of {size[0]}×{size[1]} is too thin: the model resizes it to nothing. Crop it.")
        return height, width

    def padded(self, size: tuple[int, int]) -> tuple[int, int]:
        height, width = (math.ceil(side / self.size_divisible) * self.size_divisible for side in size)
        return height, width

    def padded_range(self) -> SizeRange:
        """Every padded size that a batch can have; `opt` is that of a 3:4 landscape picture."""
        usual = self.padded(self.resized((3, 4)))
        if self.fixed_size:
            return SizeRange(min=usual, opt=usual, max=usual)
        smallest = self.padded((min(SMALLEST_SIDE, *usual),) * 2)
        return SizeRange(min=smallest, opt=usual, max=self.padded((self.max_size, self.max_size)))


class Contract(GraphForm):
    """All that is needed to run a graph without its model. It travels in the ONNX file's metadata."""

    channels: int
    detections: int
    resize: Resize
    classes: list[str]

    @property
    def inputs(self) -> list[TensorSpec]:
        size: tuple[int | str, ...] = self.input.size or ("height", "width")
        shape = (self.channels, *size) if self.input.layout == "nchw" else (*size, self.channels)
        images = TensorSpec("images", self.input.dtype, (self._batch_axis, *shape))
        return [images] if self.input.size else [images, TensorSpec("image_sizes", "int32", (self._batch_axis, 2))]

    @property
    def outputs(self) -> list[TensorSpec]:
        batch = self._batch_axis
        outputs = [
            TensorSpec("num_dets", "int32", (batch, 1)),
            TensorSpec("det_boxes", "float32", (batch, self.detections, 4)),
            TensorSpec("det_scores", "float32", (batch, self.detections)),
            TensorSpec("det_classes", "int32", (batch, self.detections)),
        ]
        return [*outputs, TensorSpec("det_exact", "int32", (batch, 1))] if self.graph.exact_output else outputs

    def profile(self, narrowed: SizeRange | None = None) -> Profile:
        """The min, opt and max shape of each input."""
        sizes = narrowed or self.resize.padded_range()

        def shape(tensor: TensorSpec, end: str) -> Shape:
            height, width = self.resize.padded(getattr(sizes, end))
            axes = {"batch": getattr(self.input.batch, end), "height": height, "width": width}
            return tuple(axes[axis] if isinstance(axis, str) else axis for axis in tensor.shape)

        return {each.name: (shape(each, "min"), shape(each, "opt"), shape(each, "max")) for each in self.inputs}

    @property
    def _batch_axis(self) -> int | str:
        return self.input.batch.max if self.input.batch.fixed else "batch"

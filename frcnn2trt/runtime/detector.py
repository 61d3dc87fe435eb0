"""A converted model that is called like the torchvision one."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from frcnn2trt.contract import Contract
from frcnn2trt.errors import InputError
from frcnn2trt.progress import QUIET, Progress
from frcnn2trt.runtime.feed import Detections, batches, make_feed, padded_size, read_outputs, size_of


class Runner(Protocol):
    kind: str
    title: str

    def __call__(self, feed: dict[str, Tensor]) -> dict[str, Tensor]: ...


class Detector:
    """A list of 0..1 CHW tensors in; for each, its `boxes`, `labels` and `scores` out, in its own pixels."""

    def __init__(
        self, runner: Runner, contract: Contract, why_no_engine: str | None = None, progress: Progress = QUIET
    ) -> None:
        self.runner, self.contract, self.why_no_engine, self.progress = runner, contract, why_no_engine, progress

    @property
    def runtime(self) -> str:
        """Either "engine" or "onnx"."""
        return self.runner.kind

    @property
    def classes(self) -> list[str]:
        return self.contract.classes

    @property
    def description(self) -> str:
        return self.runner.title + (f", because {self.why_no_engine}" if self.why_no_engine else "")

    def __repr__(self) -> str:
        return f"<Detector: {self.description}>"

    def __call__(self, images: Sequence[Tensor] | Tensor) -> list[Detections]:
        pictures = checked_images(images, self.contract.channels)
        size = self.contract.input.size
        if size and any(size_of(image) != size for image in pictures):
            self.progress.notice(f"Images are stretched to {size[0]}×{size[1]}. `input.size: any` keeps their shape.")
        return self.detect(pictures)

    def detect(self, pictures: list[Tensor]) -> list[Detections]:
        """A call without the checks on its input, or the warning about stretching."""
        # Padding affects detections near the edge, so every part of a long list is padded as the whole would be.
        padded = padded_size(pictures, self.contract) if pictures else None
        results = []
        for batch in batches(pictures, [self.contract.input.batch.max]):
            outputs = self.runner(make_feed(batch, self.contract, padded))
            if "det_exact" in outputs and not outputs["det_exact"].all():
                self.progress.notice(
                    "A budget ran out, so boxes may be missing. `frcnn2trt verify` gives the value to set."
                )
            results += read_outputs(outputs, batch, self.contract)
        return results


def checked_images(images: Sequence[Tensor] | Tensor, channels: int | None = None) -> list[Tensor]:
    for image in images:
        if not isinstance(image, Tensor):
            raise InputError(
                f"Expected a list of tensors, got a {type(image).__name__} in it. Use torchvision's to_tensor."
            )
        if image.ndim != 3 or not image.numel() or len(image) != (channels or len(image)):
            raise InputError(f"Expected a list of [{channels or 'C'},H,W] tensors, got one of {list(image.shape)}.")
        if not image.is_floating_point():
            raise InputError(f"Expected floats in 0..1, got {image.dtype}. Divide the image by 255.")
    return [image.detach() for image in images]

"""A converted model that is called like the torchvision one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from frcnn2trt.base.batching import batches
from frcnn2trt.base.errors import InputError
from frcnn2trt.base.progress import QUIET, Progress
from frcnn2trt.runtime.feed import Feed, make_feed, padded_size, read_outputs
from frcnn2trt.runtime.inputs import MinScore, above, checked_images, image_size, looks_unscaled, thresholds_by_label
from frcnn2trt.runtime.runner import Runner
from frcnn2trt.runtime.tensors import as_frame, as_tensors, device_feed, is_tensor
from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.kinds.kind import Detections
from frcnn2trt.spec.kinds.masks import paste_masks
from frcnn2trt.spec.sizes import Size


class Detector:
    """Images in; for each, its `boxes`, `labels` and `scores` out, in its own pixels.

    NumPy frames [H,W,C] in the order `color` give arrays. RGB tensors [C,H,W] in 0..1 give tensors on their device.
    """

    def __init__(
        self,
        runner: Runner,
        contract: Contract,
        why_no_engine: str | None = None,
        progress: Progress = QUIET,
        color: str = "rgb",
    ) -> None:
        self.runner, self.contract, self.why_no_engine, self.progress = runner, contract, why_no_engine, progress
        self.color = color
        # On a CPU a larger batch is hardly faster, and its memory grows with every image.
        self.batch_size = contract.input.batch.max if runner.on_gpu else contract.input.batch.min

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

    def __call__(
        self, images: Iterable[Any], min_score: MinScore | None = None, masks: Literal["full", "compact"] = "full"
    ) -> list[dict[str, Any]]:
        """`min_score` is a number, or a dict by class name.

        Full `masks` are torchvision's, [N,1,H,W]. Compact ones come as `box_masks`, [N,M,M] within each box.
        """
        if masks not in ("full", "compact"):
            raise InputError(f"masks must be full or compact, not {masks!r}.")
        thresholds = None if min_score is None else thresholds_by_label(min_score, self.classes)
        results = []
        for image, found in self._run(map(self._noticed, checked_images(images, self.contract.channels))):
            found = found if thresholds is None else above(found, thresholds)
            if masks == "full" and "box_masks" in found:
                found["masks"] = paste_masks(found.pop("box_masks"), found["boxes"], image_size(image), self.contract.mask_pasting)
            results.append(as_tensors(found, image.device) if is_tensor(image) else found)
        return results

    def detect(self, images: Sequence[Any]) -> list[Detections]:
        """Arrays for any input, with compact masks, and without the checks on it or the warnings about it."""
        return [found for _, found in self._run(images)]

    def close(self) -> None:
        """Give back the GPU's memory, and save the kernels that TensorRT-RTX has compiled."""
        self.runner.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, images: Iterable[Any]) -> Iterator[tuple[Any, Detections]]:
        padded = self.contract.input.size
        if padded is None:
            # Padding affects detections near the edge, so every part of a long list is padded as the whole would be.
            if not (images := list(images)):
                return
            padded = padded_size([image_size(image) for image in images], self.contract)
        for batch in batches(images, [self.batch_size]):
            outputs = self.runner(self._feed(batch, padded))
            if "det_exact" in outputs and not outputs["det_exact"].all():
                self.progress.notice(
                    "A budget ran out, so boxes may be missing. `frcnn2trt verify` gives the value to set."
                )
            sizes = [image_size(image) for image in batch]
            yield from zip(batch, read_outputs(outputs, sizes, self.contract), strict=True)

    def _feed(self, batch: list[Any], padded: Size) -> Feed:
        tensors = sum(map(is_tensor, batch))
        if not tensors:
            return make_feed(batch, self.contract, padded, self.color)
        if tensors < len(batch):
            raise InputError("Expected only NumPy frames or only tensors, got both in one list.")
        if self.runner.on_gpu and all(tensor.is_cuda for tensor in batch):
            return device_feed(batch, self.contract, padded)
        return make_feed([as_frame(tensor) for tensor in batch], self.contract, padded)

    def _noticed(self, image: Any) -> Any:
        size = self.contract.input.size
        if size and image_size(image) != size:
            self.progress.notice(f"Images are stretched to {size[0]}×{size[1]}. `input.size: any` keeps their shape.")
        if not self.contract.raw_pixels and looks_unscaled(image):
            self.progress.notice("These floats look like 0..255, but the model takes 0..1. Divide them by 255.")
        return image

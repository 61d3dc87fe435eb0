"""What a verification is given, checked before any heavy work."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from frcnn2trt.base.errors import InputError
from frcnn2trt.data.annotations import read_annotations
from frcnn2trt.data.dataset import Dataset, labelled
from frcnn2trt.data.images import BUILT_IN_COUNT, ImageFiles, Picture, built_in_pictures, find_images
from frcnn2trt.runtime.inputs import checked_images
from frcnn2trt.runtime.tensors import as_frame, is_tensor
from frcnn2trt.spec.config import DEFAULT_MAP_DROP
from frcnn2trt.spec.contract import Contract


@dataclass(frozen=True)
class Evidence:
    images: ImageFiles | list[Any] | None  # None stands for the built-in pictures
    dataset: Dataset | None = None
    max_map_drop: float = DEFAULT_MAP_DROP
    min_map: float | None = None
    require_engine: bool = False
    sigmas: Sequence[float] | None = None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name, value in (("--max-map-drop", self.max_map_drop), ("--min-map", self.min_map or 0)):
            if not 0 <= value <= 1:
                raise InputError(f"{name} is from 0 to 1 (0.005 is half a point), not {value}.")
        if self.min_map is not None and self.dataset is None:
            raise InputError("--min-map needs labels to measure against. Pass --images and --annotations.")

    @staticmethod
    def gather(
        images: str | Path | Iterable[Any] | None, annotations: str | Path | None = None, **limits: Any
    ) -> "Evidence":
        if not isinstance(images, str | Path):
            if annotations is not None:
                raise InputError("Annotations need the image files that they describe. Pass --images too.")
            if images is not None:
                return Evidence(list(checked_images(images)), **limits)
            note = "No --images were given, so built-in pictures of shapes are used. Your own images prove more."
            return Evidence(None, notes=[note], **limits)
        files = find_images(Path(images))
        dataset = None if annotations is None else labelled(files, read_annotations(Path(annotations)))
        return Evidence(files, dataset, notes=[*files.notes, *(dataset.notes if dataset else [])], **limits)

    @property
    def count(self) -> int:
        if self.images is None:
            return BUILT_IN_COUNT
        return len(self.images.paths if isinstance(self.images, ImageFiles) else self.images)

    def pictures(self, contract: Contract) -> Iterator[Picture]:
        if self.images is None:
            return built_in_pictures(contract.input.size, contract.channels)
        if isinstance(self.images, ImageFiles):
            return self.images.read(contract.pixels)
        images = enumerate(checked_images(self.images, contract.channels))
        return (Picture(f"image {index}", as_frame(each) if is_tensor(each) else each) for index, each in images)

"""What a verification is given, checked before any heavy work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from frcnn2trt.config import DEFAULT_MAP_DROP
from frcnn2trt.contract import Contract
from frcnn2trt.errors import InputError, first_few
from frcnn2trt.runtime.detector import checked_images
from frcnn2trt.runtime.images import BUILT_IN_COUNT, ImageFiles, Picture, built_in_pictures, find_images
from frcnn2trt.verify.annotations import Annotations


@dataclass(frozen=True)
class Evidence:
    images: ImageFiles | Sequence[Tensor] | None  # None stands for the built-in pictures
    annotations: Annotations | None
    max_map_drop: float
    require_engine: bool
    notes: list[str]

    @staticmethod
    def gather(
        images: str | Path | Sequence[Tensor] | None,
        annotations: str | Path | None = None,
        max_map_drop: float = DEFAULT_MAP_DROP,
        require_engine: bool = False,
    ) -> "Evidence":
        if not 0 <= max_map_drop <= 1:
            raise InputError(
                f"The limit on the drop in mAP is from 0 to 1 (0.005 is half a point), not {max_map_drop}."
            )
        found = find_images(Path(images)) if isinstance(images, str | Path) else images
        notes = found.notes if isinstance(found, ImageFiles) else []
        if found is None:
            notes = ["No --images were given, so built-in pictures of shapes are used. Your own images prove more."]
        if annotations is None:
            return Evidence(found, None, max_map_drop, require_engine, notes)
        if not isinstance(found, ImageFiles):
            raise InputError("Annotations need the image files that they describe. Pass --images too.")
        listed = Annotations(Path(annotations))
        unlisted = [path.name for path in found.paths if listed.find(path.name) is None]
        if len(unlisted) == len(found.paths):
            theirs = first_few([image.file_name for image in listed.file.images], 3)
            raise InputError(f"{annotations} lists none of these images ({first_few(unlisted, 3)}). It lists {theirs}.")
        if unlisted:
            notes.append(f"Left out of the mAP, because the annotations do not list them: {first_few(unlisted, 3)}.")
        if (present := len(found.paths) - len(unlisted)) < len(listed.file.images):
            notes.append(f"The mAP covers the {present} images found, of the {len(listed.file.images)} annotated.")
        return Evidence(found, listed, max_map_drop, require_engine, notes)

    @property
    def count(self) -> int:
        if self.images is None:
            return BUILT_IN_COUNT
        return len(self.images.paths if isinstance(self.images, ImageFiles) else self.images)

    def pictures(self, contract: Contract) -> Iterator[Picture]:
        if self.images is None:
            return built_in_pictures(contract.input.size, contract.channels)
        if isinstance(self.images, ImageFiles):
            return self.images.read(contract.channels)
        tensors = checked_images(self.images, contract.channels)
        return (Picture(f"image {index}", tensor.cpu().float()) for index, tensor in enumerate(tensors))

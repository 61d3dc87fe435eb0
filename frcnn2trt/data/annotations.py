"""A COCO annotations file, and how its ids correspond to a model's labels and a folder's images."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, NamedTuple
from unicodedata import normalize

from pydantic import BaseModel, BeforeValidator, FiniteFloat

from frcnn2trt.base.errors import InputError, first_few
from frcnn2trt.base.files import read_bytes
from frcnn2trt.base.validation import validate
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.data.voc import read_voc
from frcnn2trt.spec.contract import Contract, are_named

Id = int | str


class CocoImage(BaseModel):
    id: Id
    file_name: str
    height: int | None = None
    width: int | None = None


class CocoBox(BaseModel):
    image_id: Id
    category_id: Id
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: Annotated[int, BeforeValidator(lambda flag: flag or 0)] = 0
    area: float | None = None
    segmentation: Any = None
    keypoints: list[float] | None = None


class CocoCategory(BaseModel, coerce_numbers_to_str=True):
    id: Id
    name: str


class CocoFile(BaseModel):
    images: list[CocoImage]
    annotations: list[CocoBox] = []
    categories: list[CocoCategory]


class LabelMap(NamedTuple):
    labels: dict[Id, int]  # the model's, for each category
    note: str | None  # if that is not simply by id with the same names


class Annotations:
    def __init__(self, path: Path, file: CocoFile, by_stem: bool = False) -> None:
        self.path = path
        self.file = file
        self._by_stem = by_stem
        names = [plain_name(image.file_name) for image in self.file.images]
        if repeated := _repeated(names):
            raise InputError(f"{path} lists {first_few(repeated)} more than once. Images are found by name alone.")
        self._images = dict(zip(names, self.file.images, strict=True))
        for key, known in (("image_id", self.file.images), ("category_id", self.file.categories)):
            ids = {str(each.id): each.id for each in known}  # some tools quote an id in one place and not in another
            if repeated := _repeated([str(each.id) for each in known]):
                raise InputError(
                    f"{path} uses the same {key} more than once: {first_few(repeated)}. If it was merged from "
                    "several files, renumber them."
                )
            if unknown := sorted({str(getattr(box, key)) for box in file.annotations} - set(ids)):
                raise InputError(f"{path} has boxes whose {key} it does not list: {first_few(unknown)}.")
            for box in file.annotations:
                setattr(box, key, ids[str(getattr(box, key))])

    def find(self, name: str) -> CocoImage | None:
        return self._images.get(plain_name(PureWindowsPath(name).stem if self._by_stem else name))

    def box_format_problem(self) -> str | None:
        """A sign that the boxes are not COCO's x, y, width and height in pixels."""
        boxes = self.file.annotations
        images = {image.id: image for image in self.file.images}
        if all(max(box.bbox) <= 1.5 for box in boxes):
            return "The annotations' boxes are all within 0..1, and COCO's are in pixels. Multiply them by each size."
        outside = sum(box.bbox[0] + box.bbox[2] > 1.05 * (images[box.image_id].width or math.inf) for box in boxes)
        if outside > len(boxes) / 5:
            return "Many annotated boxes leave their image. They may be x1, y1, x2, y2; COCO's are x, y, width, height."
        return None

    def labels_by_category(self, contract: Contract) -> LabelMap:
        """By name. For a model with no class names, as its framework numbers a dataset's categories."""
        used = {box.category_id for box in self.file.annotations}
        needed = [category for category in self.file.categories if category.id in used]
        numbers = {str(label): label for label in contract.names_by_label}
        labels = {name.strip().casefold(): label for label, name in contract.names_by_label.items()}
        # Categories with boxes go last, so that they win over unused ones of the same name.
        named = [each for each in [*self.file.categories, *needed] if each.name.strip().casefold() in labels]
        if all(category in named for category in needed) and named:
            mapping = {each.id: labels[each.name.strip().casefold()] for each in named}
            moved = [
                f"{each.name} {each.id} -> {mapping[each.id]}"
                for each in needed
                if numbers.get(str(each.id)) != mapping[each.id]
            ]
            note = f"Category ids are mapped to labels by name: {first_few(moved)}."
            return LabelMap(mapping, note if moved and not self._by_stem else None)
        if not are_named(contract.classes) and not self._by_stem:
            ids_fit = set(map(str, used)) <= set(numbers)
            if len(self.file.categories) == len(numbers) and (contract.first_label == 0 or not ids_fit):
                note = "The model has no class names, so its labels are taken to follow the order of the category ids."
                ids = [each.id for each in self.categories_by_id()]
                return LabelMap(dict(zip(ids, numbers.values(), strict=True)), note)
            if ids_fit and contract.first_label:
                note = "The model has no class names, so category ids are taken to be its labels."
                by_text = {str(each.id): each.id for each in self.file.categories}
                return LabelMap({by_text.get(text, label): label for text, label in numbers.items()}, note)
        unknown = [f"{category.name} ({category.id})" for category in needed if category not in named]
        raise InputError(
            f"{self.path} has categories that the model does not name: {first_few(unknown)}. The model's classes are "
            f"{first_few(list(contract.names_by_label.values()), 10)}. Set model.classes to the file's names, in the "
            "order of the model's labels."
        )

    def categories_by_id(self) -> list[CocoCategory]:
        return sorted(self.file.categories, key=lambda each: (len(str(each.id)), str(each.id)))


def read_annotations(path: Path) -> Annotations:
    """A COCO file, or a folder of Pascal VOC files."""
    if path.is_dir():
        return Annotations(path, validate(CocoFile, read_voc(path), str(path)), by_stem=True)
    formats = "Annotations are a COCO .json file, or a folder of Pascal VOC .xml files."
    try:
        data = json.loads(read_bytes(path, "annotations"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid UTF-8 JSON: {error}. {formats}") from error
    if not isinstance(data, dict):
        raise InputError(f"{path} is not a COCO annotations file, which has images, annotations and categories.")
    return Annotations(path, validate(CocoFile, data, f"{path} is not a COCO annotations file"))


def _repeated(words: list[str]) -> list[str]:
    return [word for word, count in Counter(words).items() if count > 1]


def plain_name(file_name: str) -> str:
    """Without folders of either kind of slash, and with accents composed, which macOS may not have done."""
    return normalize("NFC", PureWindowsPath(file_name).name)


@dataclass(frozen=True)
class Dataset:
    images: ImageFiles  # each of which the annotations list
    annotations: Annotations
    notes: list[str]


def labelled(images: ImageFiles, annotations: Annotations) -> Dataset:
    listed = [path for path in images.paths if annotations.find(path.name)]
    unlisted = [path.name for path in images.paths if not annotations.find(path.name)]
    if not listed:
        theirs = first_few([image.file_name for image in annotations.file.images], 3)
        raise InputError(
            f"{annotations.path} lists none of these images ({first_few(unlisted, 3)}). It lists {theirs}."
        )
    notes = []
    if unlisted:
        notes.append(f"Left out of the mAP, because the annotations do not list them: {first_few(unlisted, 3)}.")
    if len(listed) < len(annotations.file.images):
        notes.append(f"The mAP covers the {len(listed)} images found, of the {len(annotations.file.images)} annotated.")
    return Dataset(ImageFiles(images.root, listed, []), annotations, notes)

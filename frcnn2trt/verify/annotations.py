"""A COCO annotations file, and how its ids correspond to a model's labels and a folder's images."""

import json
from collections import Counter
from pathlib import Path, PureWindowsPath
from unicodedata import normalize

from pydantic import BaseModel, FiniteFloat

from frcnn2trt.config_file import validate
from frcnn2trt.errors import InputError, first_few
from frcnn2trt.files import read_bytes
from frcnn2trt.model.build import class_names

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
    iscrowd: int = 0


class CocoCategory(BaseModel, coerce_numbers_to_str=True):
    id: Id
    name: str


class CocoFile(BaseModel):
    images: list[CocoImage]
    annotations: list[CocoBox] = []
    categories: list[CocoCategory]


class Annotations:
    def __init__(self, path: Path) -> None:
        try:
            data = json.loads(read_bytes(path, "annotations"))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid UTF-8 JSON: {error}. Export it again in COCO format.") from error
        if not isinstance(data, dict):
            raise InputError(f"{path} is not a COCO annotations file, which has images, annotations and categories.")
        self.path, self.file = path, validate(CocoFile, data, f"{path} is not a COCO annotations file")
        names = [_plain_name(image.file_name) for image in self.file.images]
        if repeated := _repeated(names):
            raise InputError(f"{path} lists {first_few(repeated)} more than once. Images are found by name alone.")
        self._images = dict(zip(names, self.file.images, strict=True))
        for key, known in (("image_id", self.file.images), ("category_id", self.file.categories)):
            ids = [each.id for each in known]
            if repeated := _repeated([repr(each) for each in ids]):
                raise InputError(
                    f"{path} uses the same {key} more than once: {first_few(repeated)}. If it was merged from "
                    "several files, renumber them."
                )
            if unknown := {getattr(box, key) for box in self.file.annotations} - set(ids):
                raise InputError(
                    f"{path} has boxes whose {key} it does not list: {first_few(list(map(repr, unknown)))}."
                )

    def find(self, name: str) -> CocoImage | None:
        return self._images.get(_plain_name(name))

    def labels_by_category(self, classes: list[str]) -> tuple[dict[Id, int], str | None]:
        """The model's label for each category, and a note if that is not simply by id with the same names."""
        used = {box.category_id for box in self.file.annotations}
        needed = [category for category in self.file.categories if category.id in used]
        labels = {name.strip().casefold(): label for label, name in enumerate(classes) if label}
        # Categories with boxes go last, so that they win over unused ones of the same name.
        named = [each for each in [*self.file.categories, *needed] if each.name.strip().casefold() in labels]
        if all(category in named for category in needed) and named:
            mapping = {each.id: labels[each.name.strip().casefold()] for each in named}
            moved = [f"{each.name} {each.id} -> {mapping[each.id]}" for each in needed if each.id != mapping[each.id]]
            return mapping, f"Category ids are mapped to labels by name: {first_few(moved)}." if moved else None
        if classes == class_names(None, len(classes)) and used <= set(range(1, len(classes))):
            note = "The model has no class names, so category ids are taken to be its labels."
            return {label: label for label in range(1, len(classes))}, note
        unknown = [f"{category.name} ({category.id})" for category in needed if category not in named]
        raise InputError(
            f"{self.path} has categories that the model does not name: {first_few(unknown)}. The model's classes are "
            f"{first_few(classes[1:], 10)}. Set model.classes to the file's names, in the order of the model's labels."
        )


def _repeated(words: list[str]) -> list[str]:
    return [word for word, count in Counter(words).items() if count > 1]


def _plain_name(file_name: str) -> str:
    """Without folders of either kind of slash, and with accents composed, which macOS may not have done."""
    return normalize("NFC", PureWindowsPath(file_name).name)

"""COCO's format for results: writing detections in it, and reading a file that the user's own code wrote."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import numpy as np
from pycocotools import mask as rle
from pydantic import AliasChoices, BaseModel, Field, FiniteFloat

from frcnn2trt.base.errors import InputError, counted, describe, first_few
from frcnn2trt.base.files import read_bytes
from frcnn2trt.base.progress import megabytes
from frcnn2trt.base.validation import validate
from frcnn2trt.data.annotations import Annotations, Id, plain_name
from frcnn2trt.data.decoding import stored_size
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.kinds.kind import Detections, select
from frcnn2trt.spec.sizes import Size

MAX_RESULTS_BYTES = 200_000_000
OUR_RESULTS = rb'\[\n(\]\n$|\{"image_id": [^\n]*, "file_name": )'  # how a file that `predict` wrote starts
_FORMAT = "A results file is a JSON list with a file_name or image_id, category_id, bbox and score for each detection."


def coco_fields(found: Detections, size: tuple[int, int], contract: Contract) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each detection's label, and the rest of its result."""
    for index, label in enumerate(found["labels"].tolist()):
        one = select(found, index)
        yield label, {key: value for kind in contract.kinds for key, value in kind.coco(one, size).items()}


class ResultRow(BaseModel):
    image_id: Id | None = None
    file_name: str | None = None
    category_id: Id
    category_name: str | None = Field(None, validation_alias=AliasChoices("category_name", "class"))
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    score: Annotated[FiniteFloat, Field(ge=0, le=1.0001)]
    segmentation: Any = None
    keypoints: list[FiniteFloat] | None = None


@dataclass(frozen=True)
class Results:
    """A results file's rows for some images, each image's by descending score. Their masks are RLE by now."""

    path: Path
    rows: dict[str, list[ResultRow]]  # by the image's name; one that the file is silent about has none
    sizes: dict[str, Size]
    category_ids: set[str]  # in the whole file
    has_polygons: bool
    written_by_predict: bool
    notes: list[str]

    def labels_by_category(
        self, contract: Contract, annotations: Annotations | None
    ) -> tuple[dict[str, int], str | None]:
        """The label for each category id, and a note if they differ.

        The boxes play no part in this, or a model with its classes swapped would pass.
        """
        ours = contract.names_by_label
        names = {str(row.category_id): row.category_name for rows in self.rows.values() for row in rows}
        by_name = {name.strip().casefold(): label for label, name in ours.items()}
        if all(name and name.strip().casefold() in by_name for name in names.values()):
            mapping = {each: by_name[str(name).strip().casefold()] for each, name in names.items()}
            return mapping, _mapping_note(mapping, "by the class names in its rows")
        if annotations:
            mapping = {str(each): label for each, label in annotations.labels_by_category(contract).labels.items()}
            if set(names) <= set(mapping):
                return mapping, _mapping_note(mapping, f"as category ids of {annotations.path.name}")
        for shift in (0, 1, -1):
            mapping = {str(label + shift): label for label in ours}
            if self.category_ids <= set(mapping):
                how = f"as ours {'plus' if shift > 0 else 'minus'} one, because some lie just outside ours"
                return mapping, _mapping_note(mapping, how)
        raise InputError(
            f"{self.path} has the category ids {first_few(sorted(self.category_ids), 8)}, and the model's labels are "
            f"{min(ours)} to {max(ours)}. If those are a dataset's ids, pass its --annotations."
        )


def read_results(path: Path, images: ImageFiles, annotations: Annotations | None) -> Results:
    """With `annotations`, only the images that they list are taken to be covered."""
    if path.is_file() and (size := path.stat().st_size) > MAX_RESULTS_BYTES:
        raise InputError(
            f"{path} is {megabytes(size)}, over the limit of {megabytes(MAX_RESULTS_BYTES)} for a results file. Write "
            "the predictions for a few dozen images."
        )
    text = read_bytes(path, "results file")
    listed = _listed_rows(path, text)
    finder = _ImageFinder(images, annotations)
    rows: dict[str, list[ResultRow]] = {name: [] for name in images.names if not annotations or annotations.find(name)}
    others = set()
    for number, entry in enumerate(listed, 1):
        if name := finder.find(entry):
            rows.setdefault(name, []).append(validate(ResultRow, entry, f"{path}, row {number}"))
        else:
            others.add(str(entry.get("file_name") or entry.get("image_id")))
    if not any(rows.values()):
        raise InputError(
            f"{path} has no row for any of these images ({first_few(images.names, 3)}). Its rows are for "
            f"{first_few(sorted(others), 3)}. Give the images that it was made from, and for image ids that are not "
            "the files' names, the dataset's --annotations."
        )
    sizes = {name: stored_size(images.root / name) for name in rows}
    _check_box_format(path, rows, sizes)
    has_polygons = any(isinstance(row.segmentation, list) for each in rows.values() for row in each)
    for name, each in rows.items():
        each.sort(key=lambda row: -row.score)
        for row in each:
            row.segmentation = _as_rle(row.segmentation, sizes[name], f"{path}: a mask of {name}")
    notes = [f"{path.name} also has rows for {counted(len(others), 'image')} not in --images."] if others else []
    categories = {str(entry.get("category_id")).removesuffix(".0") for entry in listed}
    return Results(path, rows, sizes, categories, has_polygons, bool(re.match(OUR_RESULTS, text)), notes)


def _listed_rows(path: Path, text: bytes) -> list[dict[str, Any]]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is empty, cut short or not UTF-8 JSON: {error}. {_FORMAT}") from error
    if not isinstance(data, list) or not all(isinstance(entry, dict) for entry in data):
        is_dataset = isinstance(data, dict) and "annotations" in data
        hint = " This one is a dataset's labels, which go with --annotations." if is_dataset else ""
        raise InputError(f"{path} is not a results file. {_FORMAT}{hint}")
    if not data:
        raise InputError(f"{path} lists no detections, so it proves nothing. Write it from images of your objects.")
    if unnamed := [number for number, entry in enumerate(data, 1) if not entry.keys() & {"file_name", "image_id"}]:
        raise InputError(f"{path}, row {unnamed[0]} does not say which image it is for. {_FORMAT}")
    return data


class _ImageFinder:
    """A row's image is its `file_name`, or its `image_id` in the annotations, or the file whose stem is that id."""

    def __init__(self, images: ImageFiles, annotations: Annotations | None) -> None:
        self._by_name = {plain_name(name): name for name in images.names}
        self._by_id: dict[str, list[str]] = defaultdict(list)
        for name in images.names:
            if annotations and (image := annotations.find(name)) and annotations.path.is_file():
                self._by_id[_id_text(image.id)].append(name)
            elif not annotations or annotations.path.is_dir():
                self._by_id[_id_text(PurePosixPath(name).stem)].append(name)

    def find(self, entry: dict[str, Any]) -> str | None:
        if file_name := entry.get("file_name"):
            return self._by_name.get(plain_name(str(file_name)))
        image_id = str(entry.get("image_id"))
        names = self._by_id.get(_id_text(image_id)) or [self._by_name.get(plain_name(image_id), "")]
        if len(names) > 1:
            raise InputError(f"The image id {image_id} could be {' or '.join(names)}. Give each row its file_name.")
        return names[0] or None


def _id_text(image_id: Id) -> str:
    """COCO's file 000000000139.jpg has the id 139."""
    text = plain_name(str(image_id))
    return text.lstrip("0") or "0" if text.isdigit() else text


def _check_box_format(path: Path, rows: dict[str, list[ResultRow]], sizes: dict[str, Size]) -> None:
    boxes = np.array([row.bbox for each in rows.values() for row in each])
    limits = np.array([sizes[name][::-1] for name, each in rows.items() for _ in each])
    wanted = "COCO's are x, y, width and height, in pixels."
    if boxes.max() <= 1.5:
        raise InputError(f"The boxes in {path} are all within 0..1. {wanted} Multiply them by each image's size.")
    if (boxes[:, 2:] < 0).any():
        raise InputError(f"Some boxes in {path} have a negative width or height. {wanted}")
    leave_image = (boxes[:, :2] + boxes[:, 2:] > 1.02 * limits + 2).any(axis=1).mean() > 0.1
    are_corners = (boxes[:, 2:] >= boxes[:, :2]).all() and (boxes[:, 2:] <= limits + 2).all()
    if are_corners and leave_image:
        raise InputError(f"The boxes in {path} look like x1, y1, x2, y2. {wanted} Write x1, y1, x2 - x1, y2 - y1.")
    if leave_image:
        raise InputError(
            f"Many boxes in {path} leave their image. {wanted} They may be centres and sizes, or in the pixels of a "
            "resized image, or from other images with the same names."
        )


def _as_rle(segmentation: Any, size: Size, subject: str) -> dict[str, Any] | None:
    if segmentation is None:
        return None
    try:
        if isinstance(segmentation, list):
            polygons = [np.array(each, float).ravel() for each in segmentation]
            # Clipped, because pycocotools walks along every edge.
            polygons = [
                each.clip(-1, max(size) + 1).tolist() for each in polygons if len(each) >= 6 and np.isfinite(each).all()
            ]
            empty = {"size": list(size), "counts": [size[0] * size[1]]}
            encoded = rle.merge(rle.frPyObjects(polygons, *size)) if polygons else rle.frPyObjects(empty, *size)
        elif tuple(segmentation["size"]) != size:
            raise ValueError(f"its size is {segmentation['size']}, and the image's is {list(size)}")
        elif isinstance(segmentation["counts"], str):
            return {"size": list(size), "counts": segmentation["counts"]}
        else:
            encoded = rle.frPyObjects(segmentation, *size)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise InputError(f"{subject} is neither COCO's RLE nor its polygons ({describe(error)}).") from error
    return {"size": list(size), "counts": encoded["counts"].decode()}


def _mapping_note(mapping: dict[str, int], how: str) -> str | None:
    moved = [f"{each} -> {label}" for each, label in mapping.items() if each != str(label)]
    return f"The file's labels are read {how}: {first_few(moved)}." if moved else None

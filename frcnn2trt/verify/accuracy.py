"""COCO mAP for torchvision and each artefact, through pycocotools."""

import io
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import dataclass

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_convert

from frcnn2trt.errors import InputError
from frcnn2trt.runtime.feed import Detections, rescale
from frcnn2trt.verify.annotations import Annotations, Id


@dataclass(frozen=True)
class Accuracy:
    map: float
    map50: float
    per_class: dict[str, float]


class Evaluator:
    """Collects results image by image. Images that the annotations do not list are left out."""

    def __init__(self, annotations: Annotations, classes: list[str]) -> None:
        self._annotations, self._classes = annotations, classes
        self._labels, self.note = annotations.labels_by_category(classes)
        self._numbers: dict[Id, int] = {}
        self._results: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, side: str, name: str, size: tuple[int, int], frame: tuple[int, int], found: Detections) -> None:
        """`found` is in the pixels of `frame`, to which an image of `size` was stretched."""
        image = self._annotations.find(name)
        if image is None:
            return
        if image.height and image.width and (image.height, image.width) != size:
            raise InputError(
                f"{name} is {size[0]}×{size[1]} (height × width, upright), but {self._annotations.path} says "
                f"{image.height}×{image.width}. Use the images that were annotated, with the same rotation."
            )
        number = self._numbers.setdefault(image.id, len(self._numbers) + 1)
        boxes = box_convert(rescale(found["boxes"], frame, size), "xyxy", "xywh")
        columns = [torch.full((len(boxes),), number), *boxes.T, found["scores"], found["labels"]]
        self._results[side].append(torch.stack([column.double() for column in columns], dim=1).numpy())

    def evaluate(self) -> dict[str, Accuracy]:
        boxes = [box for box in self._annotations.file.annotations if box.image_id in self._numbers and not box.iscrowd]
        if not boxes:
            raise InputError(f"{self._annotations.path} has no boxes on these images, so there is no mAP to measure.")
        with redirect_stdout(io.StringIO()):  # pycocotools prints
            truth = self._ground_truth()
            return {side: self._score(truth, np.concatenate(rows)) for side, rows in self._results.items()}

    def _ground_truth(self) -> COCO:
        boxes = [box for box in self._annotations.file.annotations if box.image_id in self._numbers]
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": number} for number in self._numbers.values()],
            "categories": [{"id": label} for label in sorted({self._labels[box.category_id] for box in boxes})],
            "annotations": [
                {
                    "id": number,  # renumbered, because pycocotools never matches an id of 0
                    "image_id": self._numbers[box.image_id],
                    "category_id": self._labels[box.category_id],
                    "bbox": list(box.bbox),
                    "area": box.bbox[2] * box.bbox[3],
                    "iscrowd": box.iscrowd,
                }
                for number, box in enumerate(boxes, 1)
            ],
        }
        truth.createIndex()
        return truth

    def _score(self, truth: COCO, results: np.ndarray) -> Accuracy:
        evaluation = COCOeval(truth, truth.loadRes(results) if len(results) else COCO(), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        # Its axes are overlap, recall, class, box size and list length. -1 marks a class with nothing to find.
        by_class = evaluation.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))
        per_class = {
            self._classes[label]: float(value)
            for label, value in zip(evaluation.params.catIds, by_class, strict=True)
            if value >= 0
        }
        return Accuracy(float(evaluation.stats[0]), float(evaluation.stats[1]), per_class)

"""Another config's model as the standard of accuracy."""

import dataclasses
from collections.abc import Callable

import numpy as np

from frcnn2trt.base.errors import InputError
from frcnn2trt.base.progress import Progress, Stage
from frcnn2trt.data.annotations import Annotations, CocoBox, CocoCategory, CocoFile, CocoImage
from frcnn2trt.data.dataset import Dataset
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.exporter.pipeline import Prepared
from frcnn2trt.model.support import UserModel
from frcnn2trt.runtime.feed import fit_to_graph, rescaled, size_of
from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.kinds.boxes import corner_and_size
from frcnn2trt.spec.kinds.kind import Detections, select
from frcnn2trt.verify.accuracy import Accuracy, evaluate
from frcnn2trt.verify.agreement import CONFIDENT
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.reference import Reference

MODEL_LABELS_NOTE = (
    f"With no --annotations, the baseline's own detections from a score of {CONFIDENT} up stand in as labels. "
    "This mAP measures agreement with it, not accuracy."
)


def measure_baseline(baseline: Prepared, evidence: Evidence, progress: Progress) -> tuple[Evidence, Accuracy]:
    """The evidence, with labels if it had none, and the baseline's accuracy on it."""
    if not isinstance(evidence.images, ImageFiles):
        raise InputError("--baseline compares accuracy on your own pictures. Pass --images too.")
    contract = baseline.static.contract
    detector = _torchvision_detector(baseline.built.user, contract)
    with progress.stage("Baseline") as stage:
        dataset = evidence.dataset or _model_labelled(detector, evidence.images, contract, stage)
        accuracy = evaluate(detector, dataset, contract, stage, evidence.sigmas).accuracy()
        stage.result = f"mAP {accuracy.map:.3f}"
    notes = list(dict.fromkeys([*evidence.notes, *dataset.notes]))
    return dataclasses.replace(evidence, dataset=dataset, notes=notes), accuracy


def _torchvision_detector(user: UserModel, contract: Contract) -> Callable[[np.ndarray], Detections]:
    """The untouched model on frames as that contract's graph would see them, answering in each frame's pixels."""
    reference = Reference(user, contract.model_copy(update={"precision": "fp32"}))

    def detect(frame: np.ndarray) -> Detections:
        fitted = fit_to_graph(frame, contract)
        return rescaled(reference([fitted]).detections[0], size_of(fitted), size_of(frame), contract.kinds)

    return detect


def _model_labelled(
    detector: Callable[[np.ndarray], Detections], images: ImageFiles, contract: Contract, stage: Stage
) -> Dataset:
    listed, boxes = [], []
    for number, (name, frame) in enumerate(images.read(contract.pixels)):
        stage.update(name, number, len(images.paths))
        listed.append(CocoImage(id=number, file_name=name))
        found = detector(frame)
        found = select(found, found["scores"] >= CONFIDENT)
        for bbox, label in zip(corner_and_size(found["boxes"]).tolist(), found["labels"].tolist(), strict=True):
            boxes.append(CocoBox(image_id=number, category_id=label, bbox=bbox))
    if not boxes:
        raise InputError("The baseline detects nothing with confidence. Pass --annotations, or images of your objects.")
    categories = [CocoCategory(id=label, name=name) for label, name in enumerate(contract.classes) if label]
    file = CocoFile(images=listed, annotations=boxes, categories=categories)
    return Dataset(images, Annotations(images.root, file), [MODEL_LABELS_NOTE])

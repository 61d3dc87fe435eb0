"""Detections in COCO's format for results."""

from collections.abc import Iterator
from typing import Any

from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.kinds.kind import Detections, select


def coco_fields(found: Detections, size: tuple[int, int], contract: Contract) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each detection's label, and the rest of its result."""
    for index, label in enumerate(found["labels"].tolist()):
        one = select(found, index)
        yield label, {key: value for kind in contract.kinds for key, value in kind.coco(one, size).items()}

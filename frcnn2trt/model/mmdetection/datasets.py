"""The class names that an MMDetection config gives its datasets."""

from collections.abc import Iterator
from typing import Any

from frcnn2trt.model.imported.weights import COCO_CLASSES


def class_names(values: dict[str, Any], count: int) -> list[str] | None:
    """Those of the dataset that it was trained on, or else tested on, if they are as many as the model's labels."""
    data = values.get("data")
    roots = [values.get("train_dataloader"), _at(data, "train"), values.get("test_dataloader"), _at(data, "test")]
    for dataset in _datasets(roots):
        names = _at(dataset.get("metainfo"), "classes") or dataset.get("classes")
        if names is None and dataset.get("type") == "CocoDataset":
            names = COCO_CLASSES
        if isinstance(names, list | tuple) and len(names) == count and all(isinstance(name, str) for name in names):
            return list(names)
    return None


def _at(section: Any, key: str) -> Any:
    return section.get(key) if isinstance(section, dict) else None


def _datasets(value: Any) -> Iterator[dict[str, Any]]:
    """Each section, and those that it wraps."""
    if isinstance(value, list | tuple):
        for each in value:
            yield from _datasets(each)
    elif isinstance(value, dict):
        yield value
        yield from _datasets([value.get("dataset"), value.get("datasets")])

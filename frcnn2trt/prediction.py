"""Running a converted model over images: drawn pictures, and results in COCO format."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchvision.ops import box_convert

from frcnn2trt.errors import InputError, first_few
from frcnn2trt.files import atomic_file, prepare_folder
from frcnn2trt.progress import Progress
from frcnn2trt.runtime.detector import Detector
from frcnn2trt.runtime.drawing import draw
from frcnn2trt.runtime.feed import Detections, batches, size_of
from frcnn2trt.runtime.images import ImageFiles
from frcnn2trt.verify.annotations import Annotations, Id

RESULTS_NAME = "results.json"


def predict(
    detector: Detector,
    images: ImageFiles,
    out: Path,
    min_score: float,
    annotations: Annotations | None,
    progress: Progress,
) -> None:
    """`min_score` limits what is drawn; the results hold everything. `annotations` lends them its ids."""
    if out.resolve() == images.paths[0].parent.resolve():
        raise InputError(f"{out} holds the images, and the drawn pictures would replace them. Choose another --out.")
    image_ids, category_ids = _ids(images, detector.classes, annotations)
    prepare_folder(out)
    stems = Counter(path.stem.casefold() for path in images.paths)
    size, stretched, count = detector.contract.input.size, 0, 0
    # At any size, padding to a neighbour would make an image's result depend on what else is in the folder.
    groups = batches(images.read(detector.contract.channels), [detector.contract.input.batch.opt if size else 1])
    with progress.stage("Predict") as stage, atomic_file(out / RESULTS_NAME) as results:
        results.write(b"[")
        for number, group in enumerate(groups):
            stage.update(group[0].name, number * len(group), len(images.paths))
            for (name, pixels), found in zip(group, detector.detect([each.pixels for each in group]), strict=True):
                stretched += size_of(pixels) != (size or size_of(pixels))
                stem = Path(name).stem
                with atomic_file(out / f"{stem if stems[stem.casefold()] == 1 else name}.jpg") as file:
                    draw(pixels, found, detector.classes, min_score).save(file, "JPEG", quality=92)
                for record in _records(name, image_ids[name], found, category_ids):
                    results.write((",\n" if count else "\n").encode() + json.dumps(record).encode())
                    count += 1
        results.write(b"\n]\n")
        stage.result = f"{len(images.paths):,} images, {count:,} detections"
    if size and stretched:
        progress.notice(
            f"{stretched} images were stretched to the graph's {size[0]}×{size[1]}, and their boxes mapped back."
        )


def _ids(
    images: ImageFiles, classes: list[str], annotations: Annotations | None
) -> tuple[dict[str, Id], dict[int, Id]]:
    names = [path.name for path in images.paths]
    if annotations is None:
        return {name: number for number, name in enumerate(names, 1)}, {label: label for label in range(len(classes))}
    listed = {name: image.id for name in names if (image := annotations.find(name))}
    if unlisted := [name for name in names if name not in listed]:
        raise InputError(
            f"{annotations.path} has no id for {first_few(unlisted)}. Leave those out, or drop --annotations."
        )
    categories = {label: category for category, label in annotations.labels_by_category(classes)[0].items()}
    # -1 is no category's id, so evaluators pass over a class that the file does not have.
    return listed, {label: categories.get(label, -1) for label in range(len(classes))}


def _records(name: str, image_id: Id, found: Detections, category_ids: dict[int, Id]) -> Iterator[dict[str, Any]]:
    boxes = box_convert(found["boxes"], "xyxy", "xywh").tolist()
    for box, label, score in zip(boxes, found["labels"].tolist(), found["scores"].tolist(), strict=True):
        bbox = [round(value, 3) for value in box]
        yield {
            "image_id": image_id,
            "file_name": name,
            "category_id": category_ids[label],
            "bbox": bbox,
            "score": round(score, 6),
        }

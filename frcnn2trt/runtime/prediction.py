"""Running a converted model over image files: drawn pictures, and results in COCO format."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from frcnn2trt.base.batching import batches
from frcnn2trt.base.errors import InputError, first_few
from frcnn2trt.base.files import atomic_file, is_replaceable, prepare_folder, refusal
from frcnn2trt.base.progress import Progress
from frcnn2trt.data.annotations import Annotations, Id
from frcnn2trt.data.decoding import read_image
from frcnn2trt.data.drawing import draw
from frcnn2trt.data.images import ImageFiles, Picture
from frcnn2trt.data.results import coco_fields
from frcnn2trt.runtime.detector import Detector
from frcnn2trt.runtime.feed import graph_size, size_of
from frcnn2trt.runtime.inputs import above
from frcnn2trt.spec.contract import Contract, Pixels

_RESULTS_NAME, _RESULTS_SIGNATURE = "results.json", rb'\[\n(\]\n$|\{"image_id": [^\n]*, "file_name": )'
_QUALITY, _MARK = 92, b"Drawn by frcnn2trt"


@dataclass
class Predicted:
    """What `predict` wrote, and what it could not read."""

    drawn: Path  # the folder of pictures, or the video
    results: Path
    images: int = 0
    detections: int = 0
    failures: list[str] = field(default_factory=list)
    interrupted: bool = False


def predict_images(
    detector: Detector,
    images: ImageFiles,
    pixels: Pixels,
    out: Path,
    thresholds: np.ndarray,
    annotations: Annotations | None,
    progress: Progress,
) -> Predicted:
    """`thresholds` limit what is drawn; the results hold everything. `annotations` lends them its ids."""
    contract, done = detector.contract, Predicted(out, out / _RESULTS_NAME)
    image_ids, category_ids = _ids(images.names, contract, annotations)
    targets = _claim_outputs(images, out)
    # At any size, padding to a neighbour would make an image's result depend on what else is in the folder.
    group_size = min(contract.input.batch.opt, detector.batch_size) if contract.input.size else 1
    stretched = 0
    for note in images.notes:
        progress.notice(note)
    with progress.stage("Predict") as stage, atomic_file(done.results) as results:
        results.write(b"[")
        for group in batches(_readable(images, pixels, done.failures), [group_size]):
            stage.update(group[0].name, done.images, len(images.paths))
            for (name, frame), found in zip(group, detector.detect([each.frame for each in group]), strict=True):
                done.images += 1
                stretched += size_of(frame) != graph_size(size_of(frame), contract)
                with atomic_file(targets[name]) as file:
                    draw(frame, above(found, thresholds), contract).save(file, "JPEG", quality=_QUALITY, comment=_MARK)
                for label, fields in coco_fields(found, size_of(frame), contract):
                    record = {"image_id": image_ids[name], "file_name": name, "category_id": category_ids[label]}
                    results.write((",\n" if done.detections else "\n").encode() + json.dumps(record | fields).encode())
                    done.detections += 1
        results.write(b"\n]\n")
        stage.result = f"{done.images:,} images, {done.detections:,} detections"
    if (size := contract.input.size) and stretched:
        progress.notice(
            f"{stretched} images were stretched to the graph's {size[0]}×{size[1]}, and their boxes mapped back."
        )
    return done


def _readable(images: ImageFiles, pixels: Pixels, failures: list[str]) -> Iterator[Picture]:
    for name, path in zip(images.names, images.paths, strict=True):
        try:
            yield Picture(name, read_image(path, pixels))
        except InputError as error:
            failures.append(str(error))


def _claim_outputs(images: ImageFiles, out: Path) -> dict[str, Path]:
    """Where each picture goes, once it is sure that nobody's file is there."""
    targets = {name: out / drawn for name, drawn in _drawn_names(images.names).items()}
    inputs = {path.resolve() for path in images.paths}
    if out.resolve() == images.root.resolve() or any(target.resolve() in inputs for target in targets.values()):
        raise InputError(f"{out} holds the images, and the drawn pictures would replace them. Choose another --out.")
    signature = b"\xff\xd8.*" + _MARK
    if (out / _RESULTS_NAME).exists():
        signature += b"|" + re.escape(_unmarked_header())
    for path, pattern in [(out / _RESULTS_NAME, _RESULTS_SIGNATURE), *((each, signature) for each in targets.values())]:
        if not is_replaceable(path, pattern):
            raise refusal(path, "Choose another --out")
    prepare_folder(out)
    return targets


def _unmarked_header() -> bytes:
    """The first release's pictures carry no mark. Beside its results, their encoder's tables tell them."""
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG", quality=_QUALITY)
    return file.getvalue().partition(b"\xff\xc0")[0]


def _drawn_names(names: list[str]) -> dict[str, str]:
    """All different, also where the file system ignores case."""
    stems = {name: str(PurePosixPath(name).with_suffix("")) for name in names}
    uses, taken, drawn = Counter(stem.casefold() for stem in stems.values()), set(), {}
    for name, stem in stems.items():
        chosen = stem if uses[stem.casefold()] == 1 else name
        while chosen.casefold() in taken:
            chosen += PurePosixPath(name).suffix or "_"
        taken.add(chosen.casefold())
        drawn[name] = f"{chosen}.jpg"
    return drawn


def _ids(names: list[str], contract: Contract, annotations: Annotations | None) -> tuple[dict[str, Id], dict[int, Id]]:
    if annotations is None:
        return {name: number for number, name in enumerate(names, 1)}, {label: label for label in contract.names_by_label}
    listed = {name: image.id for name in names if (image := annotations.find(name))}
    if unlisted := [name for name in names if name not in listed]:
        raise InputError(
            f"{annotations.path} has no id for {first_few(unlisted)}. Leave those out, or drop --annotations."
        )
    if len(set(listed.values())) < len(listed):
        raise InputError(f"Some images share a name, so {annotations.path} cannot tell them apart. Rename them.")
    categories = {label: category for category, label in annotations.labels_by_category(contract).labels.items()}
    # -1 is no category's id, so evaluators pass over a class that the file does not have.
    return listed, {label: categories.get(label, -1) for label in contract.names_by_label}

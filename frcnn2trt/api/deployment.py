"""Using a converted model. None of this needs torch."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from frcnn2trt.api.arguments import PathLike
from frcnn2trt.base.progress import QUIET, Progress

if TYPE_CHECKING:
    from frcnn2trt.runtime.detector import Detector
    from frcnn2trt.runtime.prediction import Predicted

DRAWN_FROM = 0.5


def load(
    converted: PathLike,
    runtime: Literal["auto", "engine", "onnx"] = "auto",
    *,
    color: Literal["rgb", "bgr"] = "rgb",
    progress: Progress = QUIET,
) -> Detector:
    """A detector from an output folder or an .onnx file. `color` is the order of channels in NumPy frames."""
    from frcnn2trt.artefact.source import Source
    from frcnn2trt.runtime.loading import open_detector

    return open_detector(Source.at(Path(converted)), runtime, color, progress)


def predict(
    converted: PathLike,
    source: PathLike,
    out: PathLike | None = None,
    *,
    min_score: float = DRAWN_FROM,
    min_score_by_class: Mapping[str, float] | None = None,
    annotations: PathLike | None = None,
    recursive: bool = False,
    bit_depth: int | None = None,
    progress: Progress = QUIET,
) -> Predicted:
    """`frcnn2trt predict`. Images that cannot be read raise nothing: they are in the result's `failures`."""
    from frcnn2trt.data.annotations import read_annotations
    from frcnn2trt.data.drawing import numbered_classes
    from frcnn2trt.data.images import find_images
    from frcnn2trt.runtime.prediction import predict_images
    from frcnn2trt.runtime.thresholds import thresholds_by_label

    folder = Path(converted)
    out = Path(out or (folder if folder.is_dir() else folder.parent) / "predictions")
    files = find_images(Path(source), recursive, leave_out=out)
    ids = None if annotations is None else read_annotations(Path(annotations))
    with progress.stage("Load") as stage:
        detector = load(folder, progress=progress)
        stage.result = detector.description
    with detector:
        thresholds = thresholds_by_label(
            dict.fromkeys(detector.classes, min_score) | dict(min_score_by_class or {}), detector.classes
        )
        if numbered := numbered_classes(detector.classes):
            progress.notice(f"No font here can draw some names, so their numbers are drawn: {', '.join(numbered)}.")
        for note in files.notes:
            progress.notice(note)
        pixels = detector.contract.pixels
        pixels = pixels._replace(bit_depth=bit_depth or pixels.bit_depth)
        return predict_images(detector, files, pixels, out, thresholds, ids, progress)


def package(
    converted: PathLike,
    *,
    triton: PathLike,
    name: str | None = None,
    format: Literal["engine", "onnx"] = "engine",
    force: bool = False,
    progress: Progress = QUIET,
) -> list[Path]:
    """`frcnn2trt package`. Returns the files written."""
    from frcnn2trt.artefact.folder import Folder
    from frcnn2trt.serve import triton as repository

    return repository.package(
        Folder(converted), Path(triton), name or Path(converted).resolve().name, format, force, progress
    )

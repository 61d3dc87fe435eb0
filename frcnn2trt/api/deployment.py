"""Using a converted model. None of this needs torch."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from frcnn2trt.api.arguments import PathLike
from frcnn2trt.base.errors import InputError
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
    from frcnn2trt.artefact.folder import Source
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
    from frcnn2trt.data.video import VideoReader, is_video
    from frcnn2trt.runtime.inputs import thresholds_by_label
    from frcnn2trt.runtime.prediction import predict_images
    from frcnn2trt.runtime.video_prediction import predict_video

    folder = Path(converted)
    out = Path(out or (folder if folder.is_dir() else folder.parent) / "predictions")
    with ExitStack() as stack:
        video = stack.enter_context(closing(VideoReader(str(source)))) if is_video(str(source)) else None
        if video and (annotations or recursive or bit_depth):
            raise InputError("--annotations, --recursive and --bit-depth are for image files. Leave them out.")
        files = None if video else find_images(Path(source), recursive, leave_out=out)
        ids = None if annotations is None else read_annotations(Path(annotations))
        with progress.stage("Load") as stage:
            detector = stack.enter_context(load(folder, progress=progress))
            stage.result = detector.description
        scores = dict.fromkeys(detector.classes, min_score) | dict(min_score_by_class or {})
        thresholds, pixels = thresholds_by_label(scores, detector.classes), detector.contract.pixels
        if numbered := numbered_classes(detector.classes):
            progress.notice(f"No font here can draw some names, so their numbers are drawn: {', '.join(numbered)}.")
        if video:
            return predict_video(detector, video, out, thresholds, progress)
        assert files is not None
        pixels = pixels._replace(bit_depth=bit_depth or pixels.bit_depth)
        return predict_images(detector, files, pixels, out, thresholds, ids, progress)


def package(
    converted: PathLike,
    *,
    triton: PathLike | None = None,
    deepstream: PathLike | None = None,
    name: str | None = None,
    format: Literal["engine", "onnx", "python"] | None = None,
    encoded: bool = False,
    force: bool = False,
    ignore_verdict: bool = False,
    progress: Progress = QUIET,
) -> list[Path]:
    """`frcnn2trt package`, for one server. Returns the files written."""
    from frcnn2trt.artefact.folder import Folder
    from frcnn2trt.serve.deepstream import write_deepstream
    from frcnn2trt.serve.triton import write_repository

    folder, options = Folder(converted), dict[str, Any](replace=force, ignore_verdict=ignore_verdict, progress=progress)
    if triton is not None and deepstream is None:
        name = name or folder.path.resolve().name
        return write_repository(folder, Path(triton), name, format or "engine", encoded=encoded, **options)
    if deepstream is not None and not (triton or name or format or encoded):
        return write_deepstream(folder, Path(deepstream), **options)
    raise InputError("Give either --triton REPO, with any of --name, --format and --encoded, or --deepstream FOLDER.")


def trtexec_command(converted: PathLike) -> str:
    """The command with which NVIDIA's trtexec builds this folder's graph."""
    from frcnn2trt.artefact.folder import Folder, Source
    from frcnn2trt.engine.profile import stored_profile, trtexec_line

    folder = Folder(converted)
    artefacts = folder.read(need_engine_intact=False)
    return trtexec_line(folder.path, stored_profile(Source.of(folder, artefacts).contract, artefacts.manifest))

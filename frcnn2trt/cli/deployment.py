"""The commands that use a converted model."""

import shlex
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

import frcnn2trt
from frcnn2trt.cli.command import command
from frcnn2trt.cli.options import Converted, Force, Verbose
from frcnn2trt.cli.summary import show_files


class Format(str, Enum):
    engine = "engine"
    onnx = "onnx"


def predict(
    folder: Converted,
    images: Annotated[Path, typer.Argument(metavar="IMAGES", help="An image, or a folder of them.")],
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Default: DIR/predictions.")] = None,
    min_score: Annotated[float, typer.Option(min=0, max=1, help="Draw boxes from this score up.")] = 0.5,
    annotations: Annotated[Path | None, typer.Option(metavar="COCO.json", help="Use this file's ids.")] = None,
    verbose: Verbose = False,
) -> None:
    """Run a converted model; write pictures with boxes, and COCO-format results."""
    with command(verbose) as terminal:
        from frcnn2trt import prediction
        from frcnn2trt.runtime.images import find_images
        from frcnn2trt.verify.annotations import Annotations

        files, ids = find_images(images), Annotations(annotations) if annotations else None
        with terminal.stage("Load") as stage:
            detector = frcnn2trt.load(folder, progress=terminal)
            stage.result = detector.description
        for note in files.notes:
            terminal.notice(note)
        out = out or (folder if folder.is_dir() else folder.parent) / "predictions"
        prediction.predict(detector, files, out, min_score, ids, terminal)
        terminal.say(f"Wrote {len(files.paths):,} pictures to {out}, showing scores from {min_score:g} up")
        show_files(terminal, [out / prediction.RESULTS_NAME])


def package(
    folder: Converted,
    triton: Annotated[Path, typer.Option(metavar="REPO", help="The Triton model repository to write into.")],
    name: Annotated[str | None, typer.Option(help="The model's name. Default: DIR's.")] = None,
    form: Annotated[Format, typer.Option("--format", help="Serve the engine, or the ONNX file.")] = Format.engine,
    force: Force = False,
    verbose: Verbose = False,
) -> None:
    """Write a model repository for NVIDIA Triton."""
    with command(verbose) as terminal:
        from frcnn2trt.folder import Folder
        from frcnn2trt.serve.triton import package as write_repository

        files = write_repository(Folder(folder), triton, name or folder.resolve().name, form.value, force, terminal)
        show_files(terminal, files)
        terminal.say(f"Next: tritonserver --model-repository {shlex.quote(str(triton))}", "cyan")

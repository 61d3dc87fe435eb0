"""Explaining a graph or a machine. Neither needs torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from frcnn2trt.api.arguments import PathLike
from frcnn2trt.base.progress import QUIET, Progress

if TYPE_CHECKING:
    from frcnn2trt.engine.machine import Checkup
    from frcnn2trt.engine.trial import Trial


def inspect(
    file: PathLike, backend: Literal["auto", "tensorrt", "rtx"] = "auto", *, progress: Progress = QUIET
) -> Trial:
    """`frcnn2trt inspect`"""
    from frcnn2trt.artefact.onnx_file import read_onnx
    from frcnn2trt.engine.trial import try_graph

    return try_graph(read_onnx(Path(file)), backend, progress)


def doctor() -> Checkup:
    """`frcnn2trt doctor`"""
    from frcnn2trt.engine.machine import check_up

    return check_up()

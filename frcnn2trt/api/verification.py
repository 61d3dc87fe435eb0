"""Comparing a converted model with the one that it came from. A failed verification is returned, not raised."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from frcnn2trt.api.arguments import PathLike, as_config, output_folder
from frcnn2trt.base.libraries import require_full_package
from frcnn2trt.base.progress import QUIET, Progress
from frcnn2trt.spec.config import DEFAULT_MAP_DROP, Config

if TYPE_CHECKING:
    from torch import nn

    from frcnn2trt.verify.report import Report


def verify_config(
    config: PathLike | Config,
    out: PathLike | None = None,
    *,
    images: PathLike | None = None,
    onnx: PathLike | None = None,
    annotations: PathLike | None = None,
    max_map_drop: float = DEFAULT_MAP_DROP,
    min_map: float | None = None,
    baseline: PathLike | Config | None = None,
    sigmas: Sequence[float] | None = None,
    require_engine: bool = False,
    progress: Progress = QUIET,
) -> Report:
    """`frcnn2trt verify`"""
    require_full_package("verify")
    settings, path = as_config(config), output_folder(config, out if onnx is None else ".")
    standard = None if baseline is None else as_config(baseline)
    from frcnn2trt.artefact.folder import Folder
    from frcnn2trt.artefact.onnx_file import read_onnx
    from frcnn2trt.artefact.source import Source
    from frcnn2trt.exporter import pipeline
    from frcnn2trt.verify.evidence import Evidence
    from frcnn2trt.verify.run import verify_prepared

    evidence = Evidence.gather(
        images, annotations, max_map_drop=max_map_drop, min_map=min_map, require_engine=require_engine, sigmas=sigmas
    )
    source = None if onnx is None else Source(read_onnx(Path(onnx)))
    prepared = pipeline.prepare(settings, progress)
    source = source or Source.of(Folder(path), pipeline.current_artefacts(prepared, Folder(path)))
    return verify_prepared(prepared, source, evidence, progress, standard)


def verify_model(
    model: nn.Module,
    converted: PathLike,
    images: PathLike | Iterable[Any] | None = None,
    *,
    progress: Progress = QUIET,
    **checks: Any,
) -> Report:
    """Compare an output folder or an .onnx file with a model in memory, which is left unchanged.

    It takes `annotations`, `max_map_drop`, `min_map`, `sigmas` and `require_engine`, as `verify_config` does.
    """
    require_full_package("verify")
    from frcnn2trt.artefact.source import Source
    from frcnn2trt.exporter.assemble import assemble, form_of
    from frcnn2trt.model.support import examine
    from frcnn2trt.verify.evidence import Evidence
    from frcnn2trt.verify.run import record_verdict, verify_source

    evidence, source, user = Evidence.gather(images, **checks), Source.at(Path(converted)), examine(model)
    static = assemble(user.core, form_of(source.contract), source.contract.classes)
    report = verify_source(user, static, source, evidence, progress)
    record_verdict(report, source)
    return report

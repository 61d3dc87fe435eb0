"""Measuring speed."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn2trt.api.arguments import PathLike, as_config, output_folder
from frcnn2trt.base.files import prepare_file, write_text
from frcnn2trt.base.libraries import require_full_package
from frcnn2trt.base.ownership import is_replaceable, refusal
from frcnn2trt.base.progress import QUIET, Progress
from frcnn2trt.spec.config import DEFAULT_MAP_DROP, Config
from frcnn2trt.spec.config_file import load_config

if TYPE_CHECKING:
    from frcnn2trt.experiment.benchmark import Benchmark
    from frcnn2trt.experiment.gpu_check import Check
    from frcnn2trt.experiment.tuning.result import Tuning


def benchmark(
    config: PathLike | Config,
    out: PathLike | None = None,
    *,
    images: PathLike | None = None,
    batches: Sequence[int] = (),
    runs: int = 20,
    profile: bool = False,
    progress: Progress = QUIET,
) -> Benchmark:
    """`frcnn2trt benchmark CONFIG`: beside torchvision. It exports first, and builds where there is a GPU."""
    require_full_package("benchmark with a config, in place of an output folder,")
    settings, path = as_config(config), output_folder(config, out)
    from frcnn2trt.experiment.benchmark import Request
    from frcnn2trt.experiment.contenders import against_torchvision

    return against_torchvision(settings, path, Request(images, batches, runs, profile), progress)


def benchmark_folder(
    converted: PathLike,
    *,
    images: PathLike | None = None,
    batches: Sequence[int] = (),
    runs: int = 20,
    profile: bool = False,
    progress: Progress = QUIET,
) -> Benchmark:
    """`frcnn2trt benchmark DIR`: a converted model alone, which needs no torch."""
    from frcnn2trt.artefact.source import Source
    from frcnn2trt.experiment.benchmark import Request, run_benchmark

    return run_benchmark(Source.at(Path(converted)), Request(images, batches, runs, profile), progress)


def tune(
    config: PathLike | Config,
    images: PathLike,
    write: PathLike,
    *,
    annotations: PathLike | None = None,
    max_map_drop: float = DEFAULT_MAP_DROP,
    progress: Progress = QUIET,
) -> Tuning:
    """`frcnn2trt tune`. The config is written only if the result has a `winner`."""
    require_full_package("tune")
    settings, path = as_config(config), Path(write)
    from frcnn2trt.experiment.tuning.run import run_tuning
    from frcnn2trt.experiment.tuning.tuned_config import HEADING, tuned_text
    from frcnn2trt.verify.evidence import Evidence

    evidence = Evidence.gather(images, annotations, max_map_drop=max_map_drop)
    prepare_file(path)
    if not is_replaceable(path, HEADING.encode()):
        raise refusal(path, "Choose another name")
    tuning = run_tuning(settings, evidence, progress)
    if tuning.winner:
        write_text(path, tuned_text(settings, tuning, path.parent))
    return tuning


def gpu_check(
    config: PathLike, images: PathLike, out: PathLike, overrides: Sequence[str] = (), *, progress: Progress = QUIET
) -> list[Check]:
    """`frcnn2trt gpu-check`: also writes report.md in `out`."""
    require_full_package("gpu-check")
    load_config(config, overrides)
    from frcnn2trt.experiment.gpu_check import check_gpu

    return check_gpu(Path(config), overrides, Path(images), Path(out), progress)

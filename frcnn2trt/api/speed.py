"""Measuring speed."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn2trt.api.arguments import PathLike, as_config, output_folder
from frcnn2trt.base.files import is_replaceable, prepare_file, refusal, write_text
from frcnn2trt.base.libraries import require_full_package
from frcnn2trt.base.progress import QUIET, Progress
from frcnn2trt.spec.config import DEFAULT_MAP_DROP, Config
from frcnn2trt.spec.config_file import load_config

if TYPE_CHECKING:
    from frcnn2trt.experiment.benchmark import Benchmark
    from frcnn2trt.experiment.gpu_check import Check
    from frcnn2trt.optimize.tuning.result import Tuning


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
    from frcnn2trt.artefact.folder import Source
    from frcnn2trt.experiment.benchmark import Request, run_benchmark

    return run_benchmark(Source.at(Path(converted)), Request(images, batches, runs, profile), progress)




def gpu_check(
    config: PathLike, images: PathLike, out: PathLike, overrides: Sequence[str] = (), *, progress: Progress = QUIET
) -> list[Check]:
    """`frcnn2trt gpu-check`: also writes report.md in `out`."""
    require_full_package("gpu-check")
    load_config(config, overrides)
    from frcnn2trt.experiment.gpu_check import check_gpu

    return check_gpu(Path(config), overrides, Path(images), Path(out), progress)

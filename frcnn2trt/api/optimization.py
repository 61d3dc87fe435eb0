"""Making a model faster, within a limit on the accuracy that it loses."""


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
    from frcnn2trt.optimize.tuning.run import run_tuning
    from frcnn2trt.optimize.tuning.tuned_config import HEADING, tuned_text
    from frcnn2trt.proof.evidence import Evidence

    evidence = Evidence.gather(images, annotations, max_map_drop=max_map_drop)
    prepare_file(path)
    if not is_replaceable(path, HEADING.encode()):
        raise refusal(path, "Choose another name")
    tuning = run_tuning(settings, evidence, progress)
    if tuning.winner:
        write_text(path, tuned_text(settings, tuning, path.parent))
    return tuning



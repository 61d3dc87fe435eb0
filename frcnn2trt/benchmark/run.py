"""A benchmark of one config, at each batch size."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

from torch import Tensor

from frcnn2trt import pipeline
from frcnn2trt.benchmark import contenders
from frcnn2trt.benchmark.plan import Plan, plan_of
from frcnn2trt.benchmark.stages import StageCost, profile_stages
from frcnn2trt.benchmark.timing import Timing, time_in_turn
from frcnn2trt.config import Config
from frcnn2trt.contract import Contract
from frcnn2trt.engine.backend import gpu_name
from frcnn2trt.errors import InputError, StageError, describe
from frcnn2trt.folder import Folder
from frcnn2trt.machine import hardware, library_versions
from frcnn2trt.progress import Progress
from frcnn2trt.runtime.feed import batches, fit_to_graph, make_feed, resized, size_of
from frcnn2trt.runtime.loading import Source
from frcnn2trt.verify.evidence import Evidence

_MOST_IMAGES = 16


@dataclass
class Benchmark:
    hardware: dict[str, str]
    versions: dict[str, str]
    precision: str
    frame: tuple[int, int]
    repeats: int
    timings: list[Timing] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)
    profile: list[StageCost] = field(default_factory=list)  # at the smallest batch
    plan: Plan | None = None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2) + "\n"


def benchmark(
    config: Config,
    folder: Folder,
    evidence: Evidence,
    sizes: Sequence[int],
    repeats: int,
    profile: bool,
    progress: Progress,
) -> Benchmark:
    """Exports first, and builds where there is a GPU, unless the folder is up to date."""
    limits = config.input.batch
    sizes = sorted(set(sizes or (limits.min, limits.opt, limits.max)))
    if sizes[0] < limits.min or sizes[-1] > limits.max:
        raise InputError(f"--batch must be within the config's input.batch, {limits}. Widen that with --set.")
    prepared, artefacts = pipeline.produce(
        config, folder, pipeline.backend_for(config) if gpu_name() else None, progress
    )
    model, static, source = prepared.built.model, prepared.static, Source.of(folder, artefacts)
    frames = benchmark_frames(evidence, static.contract)
    result = Benchmark(hardware(), library_versions(), config.precision, size_of(frames[0]), repeats)
    for size in sizes:
        inputs = full_batches(frames, size)
        with progress.stage(f"Batch {size}") as stage:
            # In two groups: beside the CPU's long runs, a GPU would drop to its idle clock.
            for group in (contenders.on_cpu, contenders.on_gpu):
                stage.update("preparing")
                found = group(model, static, source, inputs[0])
                result.not_run |= found.not_run
                if found.runs:
                    result.timings += time_in_turn(found.runs, inputs, size, repeats, stage)
                del found  # before the next group's memory is taken
            stage.result = f"{repeats} runs of each, in turn"
    if profile:
        with progress.stage("Profile") as stage:
            feeds = [make_feed(batch, static.contract) for batch in full_batches(frames, sizes[0])]
            result.profile = profile_stages(source.model, feeds, repeats)
            stage.result = f"{repeats} runs at batch {sizes[0]}"
        try:
            result.plan = plan_of(source.model, progress)
        except StageError as error:
            result.not_run["the count of fused kernels"] = describe(error)
    return result


def benchmark_frames(evidence: Evidence, contract: Contract) -> list[Tensor]:
    """All of the first one's size, because torchvision's export and a CUDA graph each take one shape."""
    frames = [fit_to_graph(picture.pixels, contract) for picture in islice(evidence.pictures(contract), _MOST_IMAGES)]
    return [resized(frame, size_of(frames[0])) for frame in frames]


def full_batches(frames: list[Tensor], size: int) -> list[list[Tensor]]:
    return list(islice(batches(cycle(frames), [size]), max(1, len(frames) // size)))

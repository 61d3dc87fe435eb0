"""Where an engine's time goes, by stage, from TensorRT's own profiler."""

from collections.abc import Sequence
from contextlib import closing

from frcnn2trt.artefact.source import Source
from frcnn2trt.base.progress import Progress
from frcnn2trt.engine.backend import open_backend
from frcnn2trt.engine.build import build_engine
from frcnn2trt.engine.profile import stored_profile
from frcnn2trt.experiment.plan import times_by_stage
from frcnn2trt.experiment.timing import WARM_UP
from frcnn2trt.runtime.engine_runner import EngineRunner
from frcnn2trt.runtime.feed import Feed
from frcnn2trt.runtime.loading import open_engine
from frcnn2trt.spec.config import EngineConfig


def profile_engine(source: Source, feeds: Sequence[Feed], repeats: int, progress: Progress) -> dict[str, float]:
    """The engine is built again, because only a detailed one says which nodes each of its kernels came from."""
    open_engine(source).close()  # it says why, if none can run here
    assert source.artefacts is not None
    manifest = source.artefacts.manifest
    assert manifest.engine is not None
    backend, profile = open_backend(manifest.engine.backend), stored_profile(source.contract, manifest)
    settings = EngineConfig(**{key: manifest.engine.settings[key] for key in ("optimization_level", "targets")})
    plan = build_engine(source.model, profile, settings, backend, progress, detailed=True).engine
    with closing(EngineRunner(plan, backend, specialise_at_once=True)) as runner:
        for _ in range(WARM_UP):
            runner(feeds[0])
        times = runner.record_layer_times()
        for number in range(repeats):
            runner(feeds[number % len(feeds)])
        return times_by_stage(times, runner.describe_layers())

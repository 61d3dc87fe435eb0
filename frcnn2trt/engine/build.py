"""One code path from an ONNX graph to an engine, for TensorRT 8.6, 10 and 11, and TensorRT-RTX."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import onnx

from frcnn2trt.config import EngineConfig
from frcnn2trt.contract import Profile
from frcnn2trt.engine.backend import Backend, gpu_name
from frcnn2trt.engine.listeners import logger_of, monitor_for
from frcnn2trt.errors import InputError, StageError
from frcnn2trt.files import prepare_file, read_bytes, write_files
from frcnn2trt.graph.causes import NEED_PLUGINS, Finding, refusal
from frcnn2trt.graph.rules import check_rules
from frcnn2trt.progress import Progress, Stage, megabytes

_Result = TypeVar("_Result")


class GraphRefusedError(StageError):
    """TensorRT's own messages, after the causes that our rules find in the same graph."""

    def __init__(self, model: onnx.ModelProto, step: str, backend: Backend, messages: list[str]) -> None:
        if gpu_name() is None:  # this complaint about the missing driver is never the cause
            messages = sorted(messages, key=lambda message: "CUDA" in message and "35" in message)
        self.refusal = Finding(refusal(step, str(backend)), messages or ["It gave no reason."], quoted=True)
        findings = [each for each in check_rules(model) if each.cause.blocker or each.cause in NEED_PLUGINS]
        super().__init__("\n".join(["No engine was built.", *(each.explain() for each in [*findings, self.refusal])]))


def build_engine(
    model: onnx.ModelProto,
    profile: Profile,
    settings: EngineConfig,
    backend: Backend,
    progress: Progress,
    detailed: bool = False,
) -> bytes:
    """`detailed` makes the builder log each kernel."""
    logger = logger_of(backend)
    logger.take()
    logger.plan.clear()

    def parse_and_build(stage: Stage, cancelled: threading.Event) -> tuple[bytes, list[str]]:
        builder = backend.trt.Builder(logger)
        network = builder.create_network(_network_flags(backend.trt))
        parser = backend.trt.OnnxParser(network, logger)  # owns the weights until the build ends
        stage.update("parsing")
        if not parser.parse(model.SerializeToString()):
            errors = [_parser_message(parser.get_error(index)) for index in range(parser.num_errors)]
            raise GraphRefusedError(model, "parser", backend, list(dict.fromkeys(errors + logger.take()[0])))
        config = _builder_config(builder, profile, settings, backend)
        if detailed:
            config.profiling_verbosity = backend.trt.ProfilingVerbosity.DETAILED
        if hasattr(config, "progress_monitor"):
            config.progress_monitor = monitor_for(backend, stage, cancelled)
        cache = _attach_timing_cache(config, settings.timing_cache, backend, progress)
        plan = builder.build_serialized_network(network, config)
        errors, warnings = logger.take()
        if plan is None:
            raise GraphRefusedError(model, "builder", backend, errors + warnings)
        if settings.timing_cache and cache is not None:
            write_files({settings.timing_cache: bytes(config.get_timing_cache().serialize())})
        return bytes(plan), errors + warnings

    with progress.stage("Build engine") as stage:
        plan, messages = _interruptibly(functools.partial(parse_and_build, stage))
        stage.result = f"{megabytes(len(plan))}, by {backend}"
    for message in messages:
        progress.notice(f"{backend}: {message}")
    return plan


def _network_flags(trt: Any) -> int:
    """Precision comes from the graph's types. Only 8.6 lacks strong typing, and only 8.6 needs EXPLICIT_BATCH."""
    flags = trt.NetworkDefinitionCreationFlag
    return 1 << int(flags.STRONGLY_TYPED if hasattr(flags, "STRONGLY_TYPED") else flags.EXPLICIT_BATCH)


def _parser_message(error: Any) -> str:
    node = error.node_name() if hasattr(error, "node_name") else ""  # absent from 8.6
    return f"{node}: {error.desc().strip()}" if node else error.desc().strip()


def _builder_config(builder: Any, profile: Profile, settings: EngineConfig, backend: Backend) -> Any:
    trt = backend.trt
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and it would round FP32 layers to 10 bits
    config.builder_optimization_level = settings.optimization_level
    if settings.workspace_mb:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_mb * 2**20)
    shapes = builder.create_optimization_profile()
    for name, (smallest, best, largest) in profile.items():
        shapes.set_shape(name, smallest, best, largest)
    config.add_optimization_profile(shapes)
    if settings.targets:
        config.num_compute_capabilities = len(settings.targets)
        for index, target in enumerate(settings.targets):
            if not config.set_compute_capability(getattr(trt.ComputeCapability, target.upper()), index):
                raise InputError(
                    f"{backend} refuses {target} in engine.targets: {' '.join(logger_of(backend).take()[0])}"
                )
    return config


def _attach_timing_cache(config: Any, path: Path | None, backend: Backend, progress: Progress) -> Any:
    if path is None:
        return None
    if backend.is_rtx:
        progress.notice("engine.timing_cache is not used: TensorRT-RTX times no kernels while it builds.")
        return None
    prepare_file(path)
    cache = config.create_timing_cache(read_bytes(path, "timing cache") if path.exists() else b"")
    if cache is None or not config.set_timing_cache(cache, False):
        raise InputError(f"The timing cache {path} is damaged, or is from another GPU or version. Delete it.")
    return cache


def _interruptibly(work: Callable[[threading.Event], _Result]) -> _Result:
    """In a thread, because TensorRT swallows a Ctrl-C that is raised in one of its callbacks."""
    import torch

    cancelled = threading.Event()
    device = torch.cuda.current_device() if gpu_name() else None  # a new thread would start on GPU 0

    def on_this_gpu() -> _Result:
        if device is not None:
            torch.cuda.set_device(device)
        return work(cancelled)

    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(on_this_gpu).result()
        finally:
            cancelled.set()

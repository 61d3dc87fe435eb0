"""Building, running, verifying and timing every kind of engine, for one report."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from frcnn2trt import pipeline
from frcnn2trt.benchmark import contenders
from frcnn2trt.benchmark.run import benchmark_frames, full_batches
from frcnn2trt.benchmark.timing import Timing, time_in_turn
from frcnn2trt.config import Config
from frcnn2trt.config_file import load_config
from frcnn2trt.engine.backend import MODULES, TITLES
from frcnn2trt.errors import Frcnn2TrtError, describe
from frcnn2trt.folder import Folder
from frcnn2trt.machine import backend_states, hardware, library_versions
from frcnn2trt.progress import Progress
from frcnn2trt.runtime.loading import Source
from frcnn2trt.templates import render
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.report import Report
from frcnn2trt.verify.run import verify_source

_REPEATS = 50
_PLAIN_INPUT = ("input.dtype=float32", "input.layout=nchw", "input.color=rgb")
_VARIANTS = {
    "fp32": ["precision=fp32"],
    "fp16": ["precision=fp16"],
    "int8": ["precision=int8"],
    "fp16-any-size": ["precision=fp16", "input.size=any", *_PLAIN_INPUT],
    "fp16-camera": ["precision=fp16", "input.dtype=uint8", "input.layout=nhwc"],
    "fp16-native-roi-align": ["precision=fp16", "graph.roi_align=native"],
    "fp16-efficientnms": ["precision=fp16", "graph.nms=efficientnms", "graph.exact_output=false", "graph.candidates="],
}


@dataclass
class Check:
    backend: str
    variant: str
    outcome: str = "skipped"  # or passed, or FAILED
    messages: list[str] = field(default_factory=list)
    report: Report | None = None
    timings: dict[str, Timing] = field(default_factory=dict)


def run_checks(
    config_path: Path,
    overrides: Sequence[str],
    images: Path,
    out: Path,
    progress: Progress,
    variants: Sequence[str] = tuple(_VARIANTS),
) -> list[Check]:
    """INT8 is calibrated on the config's own calibration images, or else on `images`."""
    evidence = Evidence.gather(images, require_engine=True)
    calibration = load_config(config_path, overrides).calibration.images or images.absolute()
    checks = []
    for backend in (name for name in MODULES if backend_states()[TITLES[name]][0]):
        for variant in variants:
            check = Check(TITLES[backend], variant)
            checks.append(check)
            settings = [f"engine.backend={backend}", f"calibration.images={json.dumps(str(calibration))}"]
            progress.notice(f"Checking {variant} on {check.backend}.")
            try:
                config = load_config(config_path, [*overrides, *settings, *_VARIANTS[variant]])
                pipeline.backend_for(config)
            except Frcnn2TrtError as error:  # this variant does not apply to this config or backend
                check.messages.append(str(error))
                continue
            try:
                _run(check, config, Folder(out / f"{backend}-{variant}"), evidence, progress)
            except Exception as error:  # the report is the point, so one failure must not cost the rest
                check.outcome = "FAILED"
                check.messages.append(str(error) if isinstance(error, Frcnn2TrtError) else describe(error))
    return checks


def render_checks(checks: list[Check], config_name: str) -> str:
    facts = hardware() | library_versions() | {name: state for name, (_, state) in backend_states().items()}
    columns = (contenders.ENGINE, contenders.CUDA_GRAPH, contenders.AUTOCAST, contenders.EAGER_CUDA)
    return render(
        "benchmark/gpu_check.md.j2", checks=checks, config=config_name, facts=facts, columns=columns, repeats=_REPEATS
    )


def _run(check: Check, config: Config, folder: Folder, evidence: Evidence, progress: Progress) -> None:
    prepared, artefacts = pipeline.produce(config, folder, pipeline.backend_for(config), progress)
    model, static, source = prepared.built.model, prepared.static, Source.of(folder, artefacts)
    check.report = verify_source(model, static, source, evidence, progress)
    check.outcome = "passed" if check.report.passed else "FAILED"
    check.messages += check.report.failures
    with progress.stage("Time") as stage:
        size = config.input.batch.min
        inputs = full_batches(benchmark_frames(evidence, static.contract), size)
        runs = contenders.on_gpu(model, static, source, inputs[0]).runs
        check.timings = {timing.name: timing for timing in time_in_turn(runs, inputs, size, _REPEATS, stage)}
        stage.result = f"{len(runs)} ways of running, {_REPEATS} runs of each"

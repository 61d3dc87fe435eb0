"""The commands that measure speed."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from frcnn2trt.cli.command import command
from frcnn2trt.cli.options import ConfigFile, Images, JsonFile, Out, Overrides, Verbose
from frcnn2trt.cli.summary import show_files
from frcnn2trt.cli.terminal import Terminal
from frcnn2trt.config_file import default_folder, load_config
from frcnn2trt.errors import StageError
from frcnn2trt.files import prepare_file, write_text

if TYPE_CHECKING:
    from frcnn2trt.benchmark.run import Benchmark


def benchmark(
    config: ConfigFile,
    out: Out = None,
    images: Images = None,
    batch: Annotated[list[int] | None, typer.Option(help="Repeatable. Default: the config's min, opt, max.")] = None,
    runs: Annotated[int, typer.Option(min=1, max=1000, help="Timed runs of each contender.")] = 20,
    profile: Annotated[bool, typer.Option("--profile", help="Split our ONNX graph's time by stage.")] = False,
    json_file: JsonFile = None,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Time torchvision and the converted model side by side."""
    with command(verbose) as terminal:
        settings, folder = load_config(config, overrides or ()), out or default_folder(config)
        if json_file:
            prepare_file(json_file, inputs=[config, folder / "model.json"])
        from frcnn2trt.benchmark.run import benchmark as run_benchmark
        from frcnn2trt.folder import Folder
        from frcnn2trt.verify.evidence import Evidence

        evidence = Evidence.gather(images)
        for note in evidence.notes:
            terminal.notice(note)
        result = run_benchmark(settings, Folder(folder), evidence, batch or (), runs, profile, terminal)
        _show_timings(terminal, result)
        if result.profile:
            _show_profile(terminal, result)
        if json_file:
            write_text(json_file, result.to_json())
            show_files(terminal, [json_file])


def gpu_check(
    config: ConfigFile,
    images: Annotated[Path, typer.Option(help="Images to verify, time and calibrate on.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the engines and report.md.")] = Path("build/gpu-check"),
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Build, run, verify and time every kind of engine on this GPU, and write one report."""
    with command(verbose) as terminal:
        load_config(config, overrides or ())
        from frcnn2trt.benchmark.gpu_check import render_checks, run_checks
        from frcnn2trt.engine.backend import choose_backend, gpu_name

        if gpu_name() is None:
            raise StageError("gpu-check needs an NVIDIA GPU, and PyTorch sees none here. `frcnn2trt doctor` says more.")
        choose_backend("auto")
        prepare_file(out / "report.md")
        checks = run_checks(config, overrides or (), images, out, terminal)
        write_text(out / "report.md", render_checks(checks, config.name))
        terminal.table(
            [["backend", "variant", "result"], *([each.backend, each.variant, each.outcome] for each in checks)]
        )
        show_files(terminal, [out / "report.md"])
        outcomes = {check.outcome for check in checks}
        if "FAILED" in outcomes or "passed" not in outcomes:
            raise typer.Exit(1)


def _show_timings(terminal: Terminal, result: "Benchmark") -> None:
    from frcnn2trt.benchmark.contenders import EAGER, EAGER_CUDA, THEIR_ONNX

    baselines = [name for name in (EAGER, THEIR_ONNX, EAGER_CUDA) if name not in result.not_run]
    rows: list[list[object]] = [["", "batch", "median ms", "p95 ms", "images/s", *(f"÷ {name}" for name in baselines)]]
    for each in result.timings:
        ratios = [f"{each.ratios[name]:.2f}" if name in each.ratios else "" for name in baselines]
        rows.append(
            [
                each.name,
                each.batch,
                f"{each.median_ms:.1f}",
                f"{each.p95_ms:.1f}",
                f"{each.images_per_second:.2f}",
                *ratios,
            ]
        )
    terminal.table(rows)
    terminal.say(f"Frames of {result.frame[0]}×{result.frame[1]}; ours in {result.precision}. ONNX ran on the CPU.")
    terminal.say(f"CPU: {result.hardware['cpu']}. GPU: {result.hardware['gpu']}.")
    for reason in dict.fromkeys(result.not_run.values()):
        terminal.say(f"Not run: {', '.join(name for name, why in result.not_run.items() if why == reason)} ({reason}).")


def _show_profile(terminal: Terminal, result: "Benchmark") -> None:
    total = sum(cost.ms for cost in result.profile)
    rows: list[list[object]] = [["stage", "ms", "share", "network ms", "nodes", "MB written"]]
    for cost in result.profile:
        figures = [f"{cost.ms:.1f}", f"{cost.ms / total:.1%}", f"{cost.network_ms:.1f}"]
        rows.append([cost.stage.replace("_", " "), *figures, cost.nodes, f"{cost.megabytes_written:.0f}"])
    terminal.table(rows)
    outside = 1 - sum(cost.network_ms for cost in result.profile) / total
    terminal.say(f"Outside convolutions and the head's matrix products: {outside:.1%} of the time, on the CPU.")
    if plan := result.plan:
        memory = f"{plan.activation_megabytes:.0f} MB of activations at the largest batch"
        terminal.say(f"{plan.builder} fuses the graph into {plan.kernels} kernels, with {memory}.")

"""The commands that explain a graph or a machine."""

from collections import Counter
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from frcnn2trt.cli.command import command
from frcnn2trt.cli.options import Verbose


class BackendName(str, Enum):
    auto = "auto"
    tensorrt = "tensorrt"
    rtx = "rtx"


def inspect(
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="Any ONNX file.")],
    backend: Annotated[BackendName, typer.Option(help="Whose parser and builder to run.")] = BackendName.auto,
    verbose: Verbose = False,
) -> None:
    """Say why TensorRT will refuse an ONNX file. Needs no GPU."""
    with command(verbose) as terminal:
        from frcnn2trt.engine.trial import try_graph
        from frcnn2trt.graph.analysis import Analysis
        from frcnn2trt.graph.onnx_file import graph_outputs, read_onnx

        model = read_onnx(file)
        graph = Analysis(model)
        operators = Counter(node.op_type for node in graph.nodes).most_common()
        terminal.say(f"{file}: opset {graph.opset}, {len(graph.nodes):,} nodes, subgraphs included", "bold")
        for title, tensors in (("Input", graph.inputs), ("Output", graph_outputs(model))):
            for tensor in tensors:
                terminal.say(f"{title}: {tensor}")
        terminal.say(f"Operators: {', '.join(f'{name} {count}' for name, count in operators)}\n")
        trial = try_graph(model, backend.value, terminal)
        for finding in trial.findings:
            kind, style = ("Blocker", "bold red") if finding.cause.blocker else ("Warning", "yellow")
            title, _, details = finding.explain(everything=verbose).partition("\n")
            terminal.say(f"\n{kind}: {title}", style)
            terminal.say(details)
        blockers = sum(finding.cause.blocker for finding in trial.findings)
        terminal.say(f"\n{trial.outcome}\nBlockers: {blockers}. Warnings: {len(trial.findings) - blockers}.")
        if blockers:
            raise typer.Exit(1)


def doctor(verbose: Verbose = False) -> None:
    """List versions, the GPU and usable backends, and what to install."""
    with command(verbose) as terminal:
        from frcnn2trt.machine import backend_states, hardware, library_versions

        for name, version in library_versions().items():
            terminal.say(f"{name:<14}{version}")
        machine, backends = hardware(), backend_states()
        for name, value in machine.items():
            terminal.say(f"{name:<14}{value}")
        for name, (usable, state) in backends.items():
            terminal.say(f"{name:<14}{'usable' if usable else 'not usable'}: {state}", "green" if usable else "yellow")
        if not any(usable for usable, _ in backends.values()):
            terminal.say("\nNo engine can be built here. Exporting, and verifying the ONNX file, still work.")
            raise typer.Exit(1)
        if machine["gpu"] == "none":
            terminal.say(
                "\nEngines can be built here, but not run. That takes an NVIDIA GPU and a CUDA build of torch."
            )

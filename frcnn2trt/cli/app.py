"""The command line."""

from typing import Annotated

import typer

from frcnn2trt.base.version import __version__
from frcnn2trt.cli import conversion, deployment, diagnosis, optimization, speed, verification

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for function in (
    conversion.init,
    verification.convert,
    conversion.export,
    conversion.build_engine,
    verification.verify,
    deployment.predict,
    deployment.package,
    speed.benchmark,
    optimization.slim,
    optimization.tune,
    speed.gpu_check,
    diagnosis.inspect,
    diagnosis.doctor,
):
    app.command()(function)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"frcnn2trt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Turn a Faster, Mask or Keypoint R-CNN into a TensorRT engine: no plugins, and the same detections."""

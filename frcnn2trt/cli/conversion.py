"""The commands of the pipeline. Each reads its config before it imports anything heavy."""

from pathlib import Path
from typing import Annotated

import typer

import frcnn2trt
from frcnn2trt.cli.command import command
from frcnn2trt.cli.options import ConfigFile, Force, Images, JsonFile, Out, Overrides, Verbose
from frcnn2trt.cli.summary import show_files, show_folder, show_next, show_report
from frcnn2trt.config import DEFAULT_MAP_DROP
from frcnn2trt.config_file import default_folder, load_config, parse_overrides
from frcnn2trt.errors import InputError
from frcnn2trt.files import prepare_file, write_text


def init(
    checkpoint: Annotated[Path | None, typer.Argument(help="Your trained weights.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="CONFIG", help="The file to write. Default: <name>.yaml.")] = None,
    architecture: Annotated[
        str | None, typer.Option(metavar="NAME", help="A stock model, or the checkpoint's.")
    ] = None,
    weights_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Which model, if the file has several.")
    ] = None,
    trust_pickle: Annotated[
        bool, typer.Option("--trust-pickle", help="Load a pickled model. This runs its code.")
    ] = False,
    force: Force = False,
    verbose: Verbose = False,
) -> None:
    """Write a commented config for a checkpoint, or for a stock model."""
    with command(verbose) as terminal:
        if checkpoint is None and architecture is None:
            raise InputError("Give a checkpoint, or --architecture with a stock model such as fasterrcnn_resnet50_fpn.")
        out = out or Path(f"{checkpoint.stem if checkpoint else architecture}.yaml")
        if checkpoint and out.resolve() == checkpoint.resolve():
            raise InputError(f"--out is the checkpoint itself. Name a new file, such as {checkpoint.stem}.yaml.")
        if out.exists() and not force:
            raise InputError(f"{out} exists. Pass --force to replace it, or choose another --out.")
        from frcnn2trt.model.starter import checkpoint_config, stock_config

        if checkpoint:
            text = checkpoint_config(checkpoint, out.parent, architecture, weights_key, trust_pickle)
        else:
            text = stock_config(str(architecture))
        write_text(out, text)
        terminal.say(text)
        show_files(terminal, [out])
        if "# assumed" in text:
            terminal.notice("Check each line marked `assumed` against your training script. No later step can.")
        show_next(terminal, "convert", out, "--images", "YOUR_IMAGES")


def export(config: ConfigFile, out: Out = None, overrides: Overrides = None, verbose: Verbose = False) -> None:
    """Build the model, export and simplify it: DIR/model.onnx."""
    with command(verbose) as terminal:
        settings = load_config(config, overrides or ())
        show_folder(terminal, frcnn2trt.export_config(settings, out or default_folder(config), progress=terminal))
        show_next(terminal, "build-engine", config, out=out, overrides=overrides)


def build_engine(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="An exported config, or an .onnx file.")],
    out: Out = None,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Build a TensorRT engine: DIR/model.engine."""
    with command(verbose) as terminal:
        if config.suffix.lower() == ".onnx":
            values = parse_overrides(overrides or ())
            converted = frcnn2trt.build_engine(config, out, settings=values, progress=terminal)
            show_folder(terminal, converted)
            if converted.manifest.classes:
                show_next(terminal, "predict", converted.folder, "YOUR_IMAGES")
            return
        settings = load_config(config, overrides or ())
        show_folder(terminal, frcnn2trt.build_engine(settings, out or default_folder(config), progress=terminal))
        show_next(terminal, "verify", config, "--images", "YOUR_IMAGES", out=out, overrides=overrides)


def verify(
    config: ConfigFile,
    out: Out = None,
    images: Images = None,
    onnx: Annotated[Path | None, typer.Option(metavar="FILE", help="Compare this file as it is, not DIR's.")] = None,
    annotations: Annotated[Path | None, typer.Option(metavar="COCO.json", help="Measure mAP too.")] = None,
    max_map_drop: Annotated[float, typer.Option(help="Fail if mAP, from 0 to 1, drops by more.")] = DEFAULT_MAP_DROP,
    json_file: JsonFile = None,
    page: Annotated[Path | None, typer.Option("--report", metavar="FILE.html", help="Also write a page.")] = None,
    require_engine: Annotated[bool, typer.Option("--require-engine", help="Fail if the engine cannot run.")] = False,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Compare the converted model's detections with torchvision's."""
    with command(verbose) as terminal:
        settings, folder = load_config(config, overrides or ()), out or default_folder(config)
        files = [path for path in (json_file, page) if path]
        for path in files:
            prepare_file(path, inputs=[config, onnx, annotations, folder / "model.json"])
        report = frcnn2trt.verify_config(
            settings,
            folder,
            images=images,
            onnx=onnx,
            annotations=annotations,
            max_map_drop=max_map_drop,
            require_engine=require_engine,
            progress=terminal,
        )
        show_report(terminal, report)
        if json_file:
            write_text(json_file, report.to_json())
        if page:
            write_text(page, report.to_html())
        show_files(terminal, files)
        if not report.passed:
            raise typer.Exit(1)
        if onnx is None:
            show_next(terminal, "predict", folder, images or "YOUR_IMAGES")


def convert(
    config: ConfigFile, out: Out = None, images: Images = None, overrides: Overrides = None, verbose: Verbose = False
) -> None:
    """Export, build the engine and verify, in one go."""
    with command(verbose) as terminal:
        settings = load_config(config, overrides or ())
        converted = frcnn2trt.convert(settings, out or default_folder(config), images=images, progress=terminal)
        assert converted.report is not None
        show_report(terminal, converted.report)
        show_folder(terminal, converted)
        if not converted.report.passed:
            chosen = ["--images", images] if images else []
            show_next(terminal, "verify", config, *chosen, "--report", "report.html", out=out, overrides=overrides)
            raise typer.Exit(1)
        show_next(terminal, "predict", converted.folder, images or "YOUR_IMAGES")

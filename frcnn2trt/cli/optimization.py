"""The commands that make a model faster."""


from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from frcnn2trt import api
from frcnn2trt.api.conversion import is_exported
from frcnn2trt.base.errors import InputError
from frcnn2trt.cli.command import command
from frcnn2trt.cli.options import ConfigFile, Images, JsonFile, Labels, MaxMapDrop, Out, Overrides, Verbose
from frcnn2trt.cli.summary import show_files, show_next
from frcnn2trt.cli.terminal import Terminal
from frcnn2trt.spec.config import DEFAULT_MAP_DROP
from frcnn2trt.spec.config_file import default_folder, load_config

if TYPE_CHECKING:
    from frcnn2trt.experiment.benchmark import Benchmark
    from frcnn2trt.measure.plan import Plan


def tune(
    config: ConfigFile,
    images: Annotated[Path, typer.Option(help="A folder of your pictures: 100 or more, if you can.")],
    write: Annotated[Path, typer.Option(metavar="TUNED.yaml", help="The config to write.")],
    annotations: Labels = None,
    max_map_drop: MaxMapDrop = DEFAULT_MAP_DROP,
    page: Annotated[Path | None, typer.Option("--report", metavar="FILE.html", help="Default: beside --write.")] = None,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Find the fastest settings that lose no more mAP than you allow."""
    with command(verbose) as terminal:
        files, settings = api.ReportFiles(page=page or write.with_suffix(".html")), load_config(config, overrides or ())
        if write.resolve() == config.resolve():
            raise InputError("--write is the config itself, which stays the baseline. Name a new file.")
        tuning = api.tune(
            settings, images, write, annotations=annotations, max_map_drop=max_map_drop, progress=terminal
        )
        terminal.table(tuning.search_table())
        terminal.table(tuning.finalist_table())
        for fact in tuning.facts():
            terminal.say(fact)
        terminal.say(tuning.conclusion(), "bold")
        show_files(terminal, [*files.write(tuning), *([write] if tuning.winner else [])])
        if tuning.winner:
            labels = ["--annotations", annotations] if annotations else []
            show_next(
                terminal,
                "convert",
                write,
                "--images",
                images,
                *labels,
                "--baseline",
                config,
                "--max-map-drop",
                max_map_drop,
            )



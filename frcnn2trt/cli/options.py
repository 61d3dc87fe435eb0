"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config. `init` writes one.")]
Converted = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `convert` wrote.")]
Out = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="The output folder. Default: build/<config's name>.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY.PATH=VALUE", help="Override a config key. Repeatable.")
]
Images = Annotated[
    Path | None, typer.Option("--images", help="An image, or a folder of them. Default: built-in pictures.")
]
JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the results as JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace what is there.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show libraries' messages, and tracebacks.")]

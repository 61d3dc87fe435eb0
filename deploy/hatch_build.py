"""Puts the project's one package into the deploy distribution."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedCode(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        source = here if (here / "PKG-INFO").exists() else here.parent  # an sdist has its own copy
        licence = "LICENSE" if self.target_name == "sdist" else "frcnn2trt/LICENSE"
        build_data["force_include"] |= {str(source / "frcnn2trt"): "frcnn2trt", str(source / "LICENSE"): licence}

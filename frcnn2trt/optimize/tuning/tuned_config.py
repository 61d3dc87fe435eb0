"""The config that `tune` writes."""

import io
import os
import textwrap
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from frcnn2trt.optimize.tuning.finalists import changed
from frcnn2trt.optimize.tuning.result import Tuning
from frcnn2trt.spec.config import PATH_KEYS, Config

HEADING = "# Tuned by frcnn2trt."
_REASONS = {
    "graph.exact_output": "says when an image exhausts a budget",
    "model.proposal_levels": "the levels that propose boxes, from 0, the finest",
    **dict.fromkeys(("graph.nms_rounds", "graph.candidates", "graph.undecided"), "a margin over what the images used"),
}


def tuned_text(config: Config, tuning: Tuning, folder: Path) -> str:
    """`folder` is where it will be saved."""
    assert tuning.winner is not None
    tuned = changed(config, tuning.winner.values)
    data: dict[str, Any] = (
        {"model": {}, "input": {}}
        | tuned.model_dump(mode="json", exclude_defaults=True)
        | {"precision": tuned.precision}
    )
    for section, key in PATH_KEYS:
        if (path := data.get(section, {}).get(key)) and Path(path).is_absolute():
            relative = Path(os.path.relpath(path, folder.resolve())).as_posix()
            data[section][key] = relative if "." in relative else f"./{relative}"  # a file may be named random
    document, text = _commented(data, "", tuning.winner.values), io.StringIO()
    YAML().dump(document, text)
    summary = " ".join([tuning.conclusion(), *tuning.facts(), "Paths are relative to this file."])
    printable = "".join(char if char.isprintable() else " " for char in summary)
    lines = textwrap.wrap(printable, 116, initial_indent="# ", subsequent_indent="# ")
    return "\n".join([HEADING, *lines, text.getvalue()])


def _commented(value: Any, prefix: str, tuned: dict[str, Any]) -> Any:
    if isinstance(value, list):
        listed = CommentedSeq(value)
        listed.fa.set_flow_style()
        return listed
    if not isinstance(value, dict):
        return value
    section = CommentedMap((key, _commented(inner, f"{prefix}{key}.", tuned)) for key, inner in value.items())
    for key in (key for key in value if prefix + key in tuned):
        section.yaml_add_eol_comment("; ".join(filter(None, ("tuned", _REASONS.get(prefix + key)))), key, column=0)
    return section

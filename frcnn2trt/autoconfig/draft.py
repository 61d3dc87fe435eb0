"""The config that `init` writes, in which every value says where it came from."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from frcnn2trt.base.templates import render
from frcnn2trt.base.validation import validate
from frcnn2trt.spec.config_file import inline_yaml, with_values
from frcnn2trt.spec.model_config import ModelConfig

# Where a value came from.
READ = "read"  # in the checkpoint or the user's code
SOLVED = "solved"  # it reproduces the user's own predictions
MEASURED = "measured"  # the images fit it far better than any other
ESTIMATED = "estimated"  # the images fit it, and would fit its neighbours too
ASSUMED = "assumed"
_HINTS = {
    "trust_pickle": "loading this file runs code from it",
    "anchors.sizes": "one list for each level",
    "batch_norm_eps": "0 in a fine-tune of ResNet-50's COCO_V1 weights",
    "options.num_classes": "with the background",
    "loader_normalize": "what the data loader did before the model's own normalisation",
    "pooled_levels": "the backbone's levels that RoIAlign reads",
    "color": "the order of channels in training",
}


@dataclass
class Draft:
    """Dotted keys under `model`."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    class_count: int | None = None
    notes: list[str] = field(default_factory=list)  # for a user who gave no predictions to solve from

    def set(self, values: dict[str, Any], origin: str) -> None:
        given = {key: value for key, value in values.items() if value is not None}
        self.values |= json.loads(json.dumps(given))
        self.origins |= dict.fromkeys(given, origin)

    def remove(self, *keys: str) -> None:
        for key in keys:
            self.values.pop(key, None)
            self.origins.pop(key, None)

    def config(self, folder: Path) -> ModelConfig:
        return validate(ModelConfig, with_values({}, self.values), "The checkpoint's settings", folder)

    def text(self) -> str:
        sections: dict[str, list[dict[str, str]]] = {}
        for key, value in self.values.items():
            section, _, name = key.rpartition(".")
            comment = "; ".join(filter(None, (self.origins[key], _HINTS.get(key))))
            sections.setdefault(section, []).append({"name": name, "value": inline_yaml(value), "comment": comment})
        assumed = {
            key: inline_yaml(self.values[key]) for key, origin in self.origins.items() if origin in (ASSUMED, ESTIMATED)
        }
        unnamed = None if "classes" in self.values else self.class_count
        return render(
            "autoconfig/checkpoint.yaml.j2",
            top=sections.pop(""),
            sections=sections,
            assumed=assumed,
            unnamed=unnamed,
            is_imported="framework" in self.values,
        )

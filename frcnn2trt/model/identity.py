"""What makes a model this model, so that stale artefacts can be told from current ones."""

import dataclasses
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

from frcnn2trt.config import STRUCTURE_KEYS, Config
from frcnn2trt.files import read_bytes, sha256
from frcnn2trt.model.build import BuiltModel
from frcnn2trt.model.weights import inference_state
from frcnn2trt.runtime.images import find_images
from frcnn2trt.static.settings import read_settings

WEIGHTS = "the weights"


def graph_sources(config: Config, built: BuiltModel) -> dict[str, Any]:
    """Everything that decides the graph, under the name that a message should use. It holds no paths."""
    settings = config.model_dump(mode="json")
    model = {key: settings["model"][key] for key in ("architecture", "options", *STRUCTURE_KEYS)}
    return {
        WEIGHTS: _weights_hash(built),
        "the model's code": _code_hash(built),
        "the model's settings": _settings_hash(built),
        "model.classes": built.classes,
        **{f"model.{key}": value for key, value in model.items()},
        **{f"{section}.{key}": value for section in ("input", "graph") for key, value in settings[section].items()},
        "precision": config.precision,
        "calibration.images": _calibration_hash(config),
    }


def _weights_hash(built: BuiltModel) -> str:
    digest = hashlib.sha256()
    for key, value in sorted(inference_state(built.model).items()):
        digest.update(key.encode())
        digest.update(value.contiguous().numpy().data)
    return digest.hexdigest()


def _code_hash(built: BuiltModel) -> str:
    """The files that define the factory and any layers of the user's own."""
    owners = {type(layer).__module__ for layer in built.model.modules()} | {getattr(built.factory, "__module__", "")}
    modules = [sys.modules.get(name) for name in owners if name.split(".")[0] not in ("torch", "torchvision")]
    files = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
    # Line endings differ between checkouts of the same code.
    return sha256(b"".join(sorted(file.read_bytes().replace(b"\r\n", b"\n") for file in files if file.is_file())))


def _settings_hash(built: BuiltModel) -> str:
    transform = built.model.transform
    sizes = [transform.min_size[-1], transform.max_size, transform.size_divisible, transform.fixed_size]
    epsilons = [layer.eps for layer in built.model.modules() if hasattr(layer, "eps")]
    return sha256(json.dumps([dataclasses.asdict(read_settings(built.model)), sizes, epsilons], default=float).encode())


def _calibration_hash(config: Config) -> str | None:
    if config.precision != "int8" or config.calibration.images is None:
        return None
    paths = find_images(config.calibration.images).paths
    return sha256("".join(sorted(sha256(read_bytes(path, "image")) for path in paths)).encode())

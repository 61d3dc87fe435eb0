"""What a graph was made from, so that a stale one can be told from a current one."""

import dataclasses
import hashlib
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from frcnn2trt.artefact.manifest import Manifest
from frcnn2trt.base.files import read_bytes, sha256
from frcnn2trt.base.libraries import library_versions
from frcnn2trt.data.images import find_images
from frcnn2trt.exporter.assemble import StaticModel
from frcnn2trt.model.build import BuiltModel
from frcnn2trt.model.weights import inference_state
from frcnn2trt.spec.config import GRAPH_SHAPING_KEYS, Config
from frcnn2trt.static.settings import read_pooler, read_settings

_TITLES = {
    "weights": "the weights",
    "code": "the model's code",
    "imported_code": "the model's code",
    "layers": "what the model's layers compute",
    "settings": "the model's settings",
}
_PACKAGE = Path(__file__).parent.parent
_GRAPH_MAKING_LAYERS = ("spec", "artefact", "data", "runtime", "static", "model", "exporter")


def graph_sources(config: Config, built: BuiltModel, static: StaticModel) -> dict[str, Any]:
    """Everything that decides the graph. It holds no paths, and how each entry is computed is part of the format."""
    settings = config.model_dump(mode="json")
    return {
        "weights": _weights_hash(built),
        "code": _files_hash(_defining_files(built)),
        "imported_code": _files_hash(built.imported_files),
        "layers": static.probe.fingerprint,
        "settings": _settings_hash(built),
        "frcnn2trt": _files_hash(path for layer in _GRAPH_MAKING_LAYERS for path in (_PACKAGE / layer).rglob("*.py")),
        "model.classes": built.classes,
        **{f"model.{key}": settings["model"][key] for key in GRAPH_SHAPING_KEYS},
        **{f"{section}.{key}": value for section in ("input", "graph") for key, value in settings[section].items()},
        "precision": config.precision,
        "calibration.images": _calibration_hash(config),
    }


def is_reusable(manifest: Manifest, sources: dict[str, Any]) -> bool:
    """Whether an export now would give this very graph."""
    return manifest.graph.sources == sources and manifest.versions == library_versions()


def changes(manifest: Manifest, sources: dict[str, Any]) -> list[str]:
    """How the model or config differs from the graph's. Another frcnn2trt or library leaves it the same model."""
    stored, versions = manifest.graph.sources, library_versions()
    same_tracer = all(manifest.versions.get(name) == versions[name] for name in ("frcnn2trt", "torch", "torchvision"))
    ignored = {"frcnn2trt"} if same_tracer else {"frcnn2trt", "layers"}
    changed = [key for key, value in stored.items() if key not in ignored and sources.get(key) != value]
    changed += [
        key for key, value in sources.items() if key not in stored and "." in key and value not in (None, [])
    ]  # a newer key
    if set(changed) != {"layers"}:  # it follows from most others
        changed = [key for key in changed if key != "layers"]
    return list(dict.fromkeys(_TITLES.get(key, key) for key in changed))


def _weights_hash(built: BuiltModel) -> str:
    digest = hashlib.sha256()
    for key, value in sorted(inference_state(built.model).items()):
        digest.update(key.encode())
        digest.update(value.contiguous().numpy().data)
    return digest.hexdigest()


def _defining_files(built: BuiltModel) -> list[Path]:
    """Those that define the factory and any layers of the user's own."""
    owners = {type(layer).__module__ for layer in built.model.modules()} | {getattr(built.factory, "__module__", "")}
    modules = [sys.modules.get(name) for name in owners if name.split(".")[0] not in ("torch", "torchvision")]
    return [Path(file) for module in modules if (file := getattr(module, "__file__", None))]


def _files_hash(files: Iterable[Path]) -> str:
    # Line endings differ between checkouts of the same code.
    return sha256(b"".join(sorted(file.read_bytes().replace(b"\r\n", b"\n") for file in files if file.is_file())))


def _settings_hash(built: BuiltModel) -> str:
    transform = built.model.transform
    sizes = [transform.min_size[-1], transform.max_size, transform.size_divisible, transform.fixed_size]
    others = (built.model.roi_heads.mask_roi_pool, built.model.roi_heads.keypoint_roi_pool)
    poolers = [dataclasses.asdict(read_pooler(each)) for each in others if each is not None]
    epsilons = [layer.eps for layer in built.model.modules() if hasattr(layer, "eps")]
    return sha256(
        json.dumps([dataclasses.asdict(read_settings(built.model)), sizes, epsilons, *poolers], default=float).encode()
    )


def _calibration_hash(config: Config) -> str | None:
    if config.precision != "int8" or config.calibration.images is None:
        return None
    paths = find_images(config.calibration.images).paths
    return sha256("".join(sorted(sha256(read_bytes(path, "image")) for path in paths)).encode())

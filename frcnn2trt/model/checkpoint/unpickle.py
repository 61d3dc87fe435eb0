"""Opening a checkpoint file without running any code that it holds."""

import argparse
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from frcnn2trt.base.errors import InputError, describe

OPT_IN = (
    "If you trust the file, set model.trust_pickle: true (for init, pass --trust-pickle). "
    "Otherwise save the weights alone: torch.save(model.state_dict(), path)."
)
_SCRIPTED_SETTINGS = {
    "transform": {name: name for name in ("min_size", "max_size", "image_mean", "image_std")},
    "anchor_generator": {"sizes": "anchor_sizes", "aspect_ratios": "aspect_ratios"},
    "rpn": {
        "_pre_nms_top_n": "rpn_pre_nms_top_n_test",
        "_post_nms_top_n": "rpn_post_nms_top_n_test",
        **{name: f"rpn_{name}" for name in ("nms_thresh", "score_thresh")},
    },
    "roi_heads": {name: f"box_{name}" for name in ("score_thresh", "nms_thresh", "detections_per_img")},
}


class _Inert:
    """Stands in for an object that we have no use for, such as a NumPy scalar, a path or a scheduler."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _InertDict:
    """Stands in for a dict subclass, such as Lightning's hyperparameters. torch fills only plain dicts."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def open_checkpoint(path: Path, trust_pickle: bool) -> Any:
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"The checkpoint {path} {found}. model.weights takes a file, a name like COCO_V1, or random.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if _is_torchscript(path):
            return _load_torchscript(path, trust_pickle)
        if trust_pickle:
            return torch.load(path, map_location="cpu", weights_only=False)
        return _load_weights_only(path)
    except InputError:
        raise
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{path} needs code that cannot be imported ({describe(error)}). Put that code on PYTHONPATH, "
            "or save the weights alone: torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and not trust_pickle and _starts_like_a_checkpoint(path):
            raise InputError(f"{path} holds pickled objects, and loading those can run code. {OPT_IN}") from error
        raise InputError(
            f"{path} is truncated, damaged or not a PyTorch checkpoint ({path.stat().st_size:,} bytes; "
            f"{describe(error).split('. ')[0]}). Copy or save it again."
        ) from error


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _load_torchscript(path: Path, trusted: bool) -> dict[str, Any]:
    """Its weights, and the settings that scripting keeps, under torchvision's keywords."""
    if not trusted:
        raise InputError(f"{path} is a TorchScript file, and loading one can run code from it. {OPT_IN}")
    script = torch.jit.load(path, map_location="cpu")
    settings = {}
    for name, module in script.named_modules():
        for attribute, keyword in _SCRIPTED_SETTINGS.get(name.rpartition(".")[2], {}).items():
            value = getattr(module, attribute, None)
            settings[keyword] = value["testing"] if isinstance(value, dict) else value
    return {"model": script.state_dict(), "settings": settings}


def _load_weights_only(path: Path) -> Any:
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    if "torchvision.models.detection.roi_heads.RoIHeads" in foreign:
        raise InputError(f"{path} holds a pickled whole model, and loading one runs code from the file. {OPT_IN}")
    stand_ins: list[Any] = [
        (_InertDict if name.lower().endswith("dict") else _Inert, name)
        for name in foreign
        if name != "argparse.Namespace"
    ]
    with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _starts_like_a_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2).startswith((b"PK", b"\x80"))

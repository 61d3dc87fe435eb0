"""Finding the Faster R-CNN in a checkpoint, however a training script nested and named it."""

import argparse
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from frcnn2trt.base.errors import InputError, first_few
from frcnn2trt.model.checkpoint.unpickle import open_checkpoint

MODEL_PARTS = ("backbone.", "rpn.", "roi_heads.")
TOP_LEVEL = "."
_MAX_DEPTH = 6
_CLASS_NAME_KEYS = {"classes", "class_names", "classnames", "categories", "labels", "names", "id2label", "class_to_idx"}
# torchvision 0.13 wrapped these convolutions in a Sequential.
_OLD_NAMES = (
    (re.compile(r"^(rpn\.head\.conv)\.(weight|bias)$"), r"\1.0.0.\2"),
    (re.compile(r"^(backbone\.fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$"), r"\1.0.\2"),
    *((re.compile(rf"^(roi_heads\.mask_head)\.mask_fcn{n + 1}\.(weight|bias)$"), rf"\1.{n}.0.\2") for n in range(9)),
)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Tensor]  # keys as in a bare FasterRCNN
    whole_model: nn.Module | None
    name_lists: list[list[str]]  # anything in the file that could be class names
    recorded: dict[str, Any] = field(default_factory=dict)  # its other entries, by the last part of their names


def read_checkpoint(path: Path, key: str | None = None, trust_pickle: bool = False) -> Checkpoint:
    """`key` chooses among several models in one file."""
    entries = list(_walk(open_checkpoint(path, trust_pickle)))
    tensors = {name.replace("_orig_mod.", ""): value for name, value in entries if isinstance(value, Tensor)}
    prefixes = {match[1] for name in tensors if (match := re.fullmatch(r"(.*\.|)rpn\.head\..*weight", name))}
    prefix = _choose(path, sorted(prefixes), key, list(tensors))
    state = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
    state = {name: value for name, value in state.items() if name.startswith(MODEL_PARTS)}
    models = {name.replace("_orig_mod.", ""): value for name, value in entries if isinstance(value, nn.Module)}
    names = [_as_names(value) for name, value in entries if name.rpartition(".")[2].lower() in _CLASS_NAME_KEYS]
    return Checkpoint(
        path, state, _whole_model(models, prefix, key), [each for each in names if each], _recorded(entries)
    )


def _recorded(entries: list[tuple[str, Any]]) -> dict[str, Any]:
    """A name that stands for different values in different places says nothing."""
    values: dict[str, list[Any]] = {}
    for name, value in entries:
        if _is_plain(value):
            values.setdefault(name.rpartition(".")[2].lower(), []).append(value)
    return {name: found[0] for name, found in values.items() if all(each == found[0] for each in found)}


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, str | int | float)


def _whole_model(modules: dict[str, nn.Module], prefix: str, key: str | None) -> nn.Module | None:
    """The outermost module around the detector, since that is what its user calls, unless `key` names the detector."""
    if not isinstance(modules.get(prefix), GeneralizedRCNN):
        return None
    around = sorted((name for name in modules if prefix.startswith(name)), key=len)
    return modules[next((name for name in around if key and f".{name}".endswith(f".{key}.")), around[0])]


def modern_name(key: str) -> str:
    for pattern, replacement in _OLD_NAMES:
        key = pattern.sub(replacement, key)
    return key


def _walk(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Everything in the file under its dotted name. A module's name ends with the dot."""
    prefix = f"{name}." if name else ""
    if isinstance(value, nn.Module):
        yield from ((f"{prefix}{inner}." if inner else prefix, module) for inner, module in value.named_modules())
        value = value.state_dict()
    elif isinstance(value, argparse.Namespace):
        value = vars(value)
    yield name, value
    if depth < _MAX_DEPTH and isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(inner, f"{prefix}{key}", depth + 1)


def _choose(path: Path, prefixes: list[str], key: str | None, tensor_names: list[str]) -> str:
    if not prefixes and (kind := foreign_kind(tensor_names)):
        raise InputError(f"{path} holds no torchvision Faster R-CNN, but {kind}")
    if not prefixes:
        found = f"Its tensors are {first_few(tensor_names, 3)}" if tensor_names else "It has no tensors"
        raise InputError(
            f"{path} holds no torchvision Faster R-CNN: no key contains rpn.head. {found}. "
            "Save the whole detector's weights: torch.save(model.state_dict(), path)."
        )
    labels = {prefix.removesuffix(".") or TOP_LEVEL: prefix for prefix in prefixes}
    if key is None:
        matches = list(labels)
    else:
        matches = [key] if key in labels else [label for label in labels if f".{key}." in f".{label}."]
    if len(matches) == 1:
        return labels[matches[0]]
    problem = f"holds {len(labels)} models" if key is None else f"has no single model under {key!r}"
    raise InputError(
        f"{path} {problem}. Set model.weights_key (for init, pass --weights-key) to one of: {', '.join(labels)}."
    )


def _as_names(value: Any) -> list[str] | None:
    """A list of names, or a mapping between names and consecutive labels, in label order."""
    if isinstance(value, Mapping):
        by_label = (
            value
            if all(isinstance(key, int) for key in value)
            else {label: name for name, label in value.items() if isinstance(label, int)}
        )
        first = min(by_label, default=0)
        value = [by_label.get(first + offset) for offset in range(len(value))]
    is_names = isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
    return list(value) if is_names else None


_ONE_STAGE = "It is a one-stage detector, which frcnn2trt does not convert."
_OTHER_FRAMEWORK = "Its layers and box arithmetic are not torchvision's. {} has its own way to TensorRT."
# The first that matches wins.
_KINDS = (
    (r"head\.regression_head\.bbox_ctrness\.", "torchvision's FCOS", _ONE_STAGE),
    (r"head\.classification_head\.module_list\.", "torchvision's SSD or SSDlite", _ONE_STAGE),
    (r"head\.classification_head\.cls_logits\.", "torchvision's RetinaNet", _ONE_STAGE),
    (r"proposal_generator\.|backbone\.bottom_up\.", "a detectron2 model", _OTHER_FRAMEWORK.format("detectron2")),
    (
        r"rpn_head\.rpn_conv\.|neck\.lateral_convs\.|bbox_head\.",
        "an MMDetection model",
        _OTHER_FRAMEWORK.format("MMDeploy"),
    ),
)


def foreign_kind(keys: Iterable[str]) -> str | None:
    """What it is, and why it does not convert."""
    listing = "\n".join(keys)
    matching = (f"{name}. {why}" for pattern, name, why in _KINDS if re.search(rf"(^|\.)({pattern})", listing, re.M))
    return next(matching, None)

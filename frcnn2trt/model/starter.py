"""The commented config that `init` writes."""

import io
import os
from pathlib import Path
from typing import Any

import torch
from ruamel.yaml import YAML

from frcnn2trt.base.errors import InputError, suggest
from frcnn2trt.base.templates import render
from frcnn2trt.model.architectures import build_architecture
from frcnn2trt.model.build import class_count, may_need_zero_eps, stored_class_names
from frcnn2trt.model.checkpoint import read_checkpoint
from frcnn2trt.model.recognise import recognise
from frcnn2trt.model.support import examine
from frcnn2trt.spec.config import ARCHITECTURES, STOCK_ARCHITECTURES, ModelConfig

_GREY_MEAN, _GREY_STD = 0.449, 0.226  # ImageNet's, averaged over its channels


def stock_config(architecture: str) -> str:
    if architecture not in STOCK_ARCHITECTURES:
        raise InputError(
            f"torchvision has no weights for {architecture!r}. {suggest(architecture, STOCK_ARCHITECTURES)}"
        )
    config = ModelConfig(architecture=architecture, weights="COCO_V1")
    return _render(source="stock", model=config, weights=config.weights, options=_default_options(config))


def checkpoint_config(path: Path, folder: Path, architecture: str | None, key: str | None, trust_pickle: bool) -> str:
    """`folder` is where the config will be saved."""
    if architecture is not None and architecture not in ARCHITECTURES:
        raise InputError(f"Unknown architecture {architecture!r}. {suggest(architecture, ARCHITECTURES)}")
    checkpoint = read_checkpoint(path, key, trust_pickle)
    relative = Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve()))
    common = {
        "weights": relative.as_posix() if relative.suffix else f"./{relative.as_posix()}",  # a file may be named random
        "weights_key": key,
        "trust_pickle": trust_pickle,
        "classes": stored_class_names(checkpoint),
        "class_count": class_count(checkpoint),
    }
    if checkpoint.whole_model is not None and architecture is None:
        examine(checkpoint.whole_model)
        return _render(source="pickle", **common)
    config = recognise(checkpoint, [architecture] if architecture else ARCHITECTURES)
    return _render(
        source="checkpoint",
        model=config,
        options=_default_options(config),
        variant_assumed=architecture is None and "mobilenet_v3" in str(config.architecture),
        eps=0 if may_need_zero_eps(config, checkpoint) else 1e-5,
        **common,
    )


def _default_options(config: ModelConfig) -> dict[str, Any]:
    with torch.device("meta"):
        model = build_architecture(config.model_copy(update={"weights": "random"}), None)
    transform, channels = model.transform, config.channels or 3
    return {
        "min_size": transform.min_size[-1],
        "max_size": transform.max_size,
        "image_mean": [*transform.image_mean, _GREY_MEAN][:channels] if channels > 2 else [_GREY_MEAN] * channels,
        "image_std": [*transform.image_std, _GREY_STD][:channels] if channels > 2 else [_GREY_STD] * channels,
        "rpn_pre_nms_top_n_test": model.rpn._pre_nms_top_n["testing"],
        "rpn_post_nms_top_n_test": model.rpn._post_nms_top_n["testing"],
        "rpn_nms_thresh": model.rpn.nms_thresh,
        "rpn_score_thresh": model.rpn.score_thresh,
        "box_score_thresh": model.roi_heads.score_thresh,
        "box_nms_thresh": model.roi_heads.nms_thresh,
        "box_detections_per_img": model.roi_heads.detections_per_img,
    }


def _render(**values: Any) -> str:
    return render("model/starter.yaml.j2", yaml=_inline_yaml, **values)


def _inline_yaml(value: Any) -> str:
    """Quoted wherever YAML would read it as anything but this value."""
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style, writer.width = True, 10**9
    writer.dump([value], text)
    return text.getvalue().strip()[1:-1]

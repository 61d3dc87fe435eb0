"""Working out a checkpoint's architecture from its keys and shapes."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from frcnn2trt.base.errors import InputError
from frcnn2trt.base.validation import validate
from frcnn2trt.model.architectures import build_architecture
from frcnn2trt.model.checkpoint import Checkpoint, modern_name
from frcnn2trt.model.weights import inference_state, used_in_inference
from frcnn2trt.spec.config import ARCHITECTURES, TUTORIAL_ARCHITECTURE, ModelConfig

State = dict[str, Tensor]

_FACTORY_HELP = """Describe it with a factory, a function of yours that returns the model:

  # my_model.py
  def build(**options):
      return FasterRCNN(my_backbone, num_classes=..., **options)

  # my_model.yaml
  model:
    factory: my_model.py:build
    weights: {name}
  input:
    size: any"""


def recognise(checkpoint: Checkpoint, architectures: Sequence[str] = ARCHITECTURES) -> ModelConfig:
    """The first architecture that, reshaped to the checkpoint's sizes, has exactly its keys and shapes."""
    state = {modern_name(key): value for key, value in used_in_inference(checkpoint.state).items()}
    shapes = {key: value.shape for key, value in state.items()}
    part = "backbone"
    for architecture in architectures:
        try:
            config = validate(ModelConfig, _reshaped(architecture, state) | {"weights": str(checkpoint.path)}, "")
            with torch.device("meta"):
                built = inference_state(build_architecture(config, None))
        except (LookupError, InputError):  # the keys or sizes make no sense for this architecture
            continue
        differing = {key for key, _ in shapes.items() ^ {key: value.shape for key, value in built.items()}.items()}
        if not differing:
            return config
        if not any(key.startswith("backbone.") for key in differing):
            part = f"head (at {min(differing)})"
    known = "one that frcnn2trt knows" if len(architectures) > 1 else f"that of {architectures[0]}"
    raise InputError(
        f"The {part} in {checkpoint.path} is not {known}. {_FACTORY_HELP.format(name=checkpoint.path.name)}"
    )


def _reshaped(architecture: str, state: State) -> dict[str, Any]:
    is_resnet = "mobilenet" not in architecture
    stem = (
        "backbone.body.conv1"
        if is_resnet
        else "backbone.0.0"
        if architecture == TUTORIAL_ARCHITECTURE
        else "backbone.body.0.0"
    )
    per_cell, features = state["rpn.head.cls_logits.weight"].shape[:2]
    classes, width = state["roi_heads.box_predictor.cls_score.weight"].shape[:2]
    pooled_inputs = state[
        "roi_heads.box_head.5.weight" if architecture.endswith("fpn_v2") else "roi_heads.box_head.fc6.weight"
    ].shape[1]
    laterals = [value for key, value in sorted(state.items()) if re.fullmatch(r".*inner_blocks\.\d\.0\.weight", key)]
    layers = None
    if is_resnet and len(laterals) != 4:
        first_width = 256 if "backbone.body.layer1.0.conv3.weight" in state else 64
        layers = [(lateral.shape[1] // first_width).bit_length() for lateral in laterals]
    return {
        "architecture": architecture,
        "options": {"num_classes": classes},
        "channels": state[f"{stem}.weight"].shape[1],
        "fpn_layers": layers,
        "anchors": _likely_anchors(per_cell, len(laterals) + 1, is_resnet),
        "pooler": {"output_size": math.isqrt(pooled_inputs // features)},
        "head_width": width,
    }


def _likely_anchors(per_cell: int, levels: int, one_octave_per_level: bool) -> dict[str, Any]:
    """torchvision's defaults where the count fits them, and otherwise an even spread of the right count."""
    shapes = 3 if per_cell % 3 == 0 else per_cell
    ratios = [round(2 ** (index - (shapes - 1) / 2), 3) for index in range(shapes)]
    count = per_cell // shapes
    if one_octave_per_level:
        sizes = [[round(32 * 2 ** (level + index / count)) for index in range(count)] for level in range(levels)]
    else:
        sizes = [[32 * 2**index for index in range(count)] for _ in range(levels)]
    return {"sizes": sizes, "aspect_ratios": ratios}

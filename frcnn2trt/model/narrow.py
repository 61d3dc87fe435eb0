"""Giving a built model the widths that its config names, before its weights are loaded."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from frcnn2trt.base.errors import InputError, suggest
from frcnn2trt.model.wiring import Channels, cannot_narrow, hidden_layers, in_rpn, pyramid_of
from frcnn2trt.spec.model_config import ModelConfig


def narrow(model: Any, config: ModelConfig) -> None:
    """Resize the layers in place. `model` names them as torchvision does. A layer that changes has new weights."""
    if not (config.fpn_channels or config.rpn_channels or config.hidden_channels):
        return
    if config.weights_name:
        raise InputError(
            f"{config.weights} weights fit only the stock widths. Remove the keys that change them, and run "
            "`frcnn2trt slim` for narrower weights."
        )
    hidden = hidden_layers(model)
    if config.fpn_channels:
        pyramid = pyramid_of(model)
        # torchvision makes the RPN as wide as the FPN.
        following = [each for each in in_rpn(hidden) if each.width_in(model) == pyramid.outer.width_in(model)]
        for channels in (pyramid.inner, pyramid.outer, *following):
            set_width(model, channels, config.fpn_channels)
        model.backbone.out_channels = config.fpn_channels
    if config.rpn_channels:
        if not in_rpn(hidden):
            raise cannot_narrow("its RPN has no plain hidden layer for model.rpn_channels to apply to")
        for channels in in_rpn(hidden):
            set_width(model, channels, config.rpn_channels)
    for name, width in (config.hidden_channels or {}).items():
        if name not in hidden:
            raise InputError(f"model.hidden_channels: {name} is no hidden layer of this model. {suggest(name, hidden)}")
        set_width(model, hidden[name], width)


def set_width(model: nn.Module, channels: Channels, width: int) -> None:
    old = channels.width_in(model)
    if width == old:
        return
    for writer in channels.writers:
        _resize(model.get_submodule(writer.layer), "out", width)
        if writer.norm:
            _resize_norm(model.get_submodule(writer.norm), width)
    for name in channels.readers:
        layer: Any = model.get_submodule(name)
        _resize(layer, "in", layer.weight.shape[input_axis(layer)] // old * width)  # a linear layer reads many cells


def input_axis(layer: nn.Module) -> int:
    """Of its weight. The other of the first two axes is the output's."""
    return 0 if isinstance(layer, nn.ConvTranspose2d) else 1


def stored_widths(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The config's `hidden_channels` that make the hidden layers of `model` as wide as those in `state`."""
    widths = {}
    for name, channels in hidden_layers(model).items():
        width = state[f"{name}.weight"].shape[1 - input_axis(model.get_submodule(name))]
        if width != channels.width_in(model):
            widths[name] = width
    return widths


def _resize(layer: Any, side: str, count: int) -> None:
    shape = list(layer.weight.shape)
    shape[input_axis(layer) if side == "in" else 1 - input_axis(layer)] = count
    layer.weight = nn.Parameter(layer.weight.new_empty(shape), layer.weight.requires_grad)
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
    if side == "out" and layer.bias is not None:  # a layer that only reads other channels keeps its bias
        layer.bias = nn.Parameter(layer.bias.new_zeros(count), layer.bias.requires_grad)
    setattr(layer, f"{side}_features" if isinstance(layer, nn.Linear) else f"{side}_channels", count)


def _resize_norm(norm: Any, count: int) -> None:
    for name, neutral in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
        if (old := getattr(norm, name)) is not None:
            new = old.new_full((count,), neutral)
            setattr(norm, name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)
    if hasattr(norm, "num_features"):
        norm.num_features = count

"""Counting what each convolution and linear layer computes and moves, while a model runs in PyTorch."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

HALF = 2  # bytes


@dataclass
class LayerWork:
    """Its tensors are counted in FP16."""

    giga_operations: float = 0
    input_megabytes: float = 0
    output_megabytes: float = 0
    weight_megabytes: float = 0
    calls: int = 0


@contextmanager
def counting(layers: nn.Module) -> Iterator[dict[str, LayerWork]]:
    """By each layer's name, summed over the calls within the block."""
    work = defaultdict[str, LayerWork](LayerWork)
    hooks = [
        layer.register_forward_hook(partial(_count, work[name]))
        for name, layer in layers.named_modules()
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear)
    ]
    try:
        yield work
    finally:
        for hook in hooks:
            hook.remove()


def _count(work: LayerWork, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    values = inputs[0] if isinstance(layer, nn.ConvTranspose2d) else output
    work.giga_operations += 2 * values.numel() * layer.weight[0].numel() / 1e9
    work.input_megabytes += HALF * inputs[0].numel() / 1e6
    work.output_megabytes += HALF * output.numel() / 1e6
    work.calls += 1
    work.weight_megabytes += HALF * layer.weight.numel() / 1e6

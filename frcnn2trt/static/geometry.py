"""Sizes as tensors, whether they are constants or follow a dynamic input."""

from collections.abc import Sequence

import torch
from torch import Tensor


def size_vector(sizes: Sequence[int], device: torch.device) -> Tensor:
    """int64 [len(sizes)]"""
    # `torch.tensor` would freeze a dynamic size, and its copy from the host cannot be captured in a CUDA graph.
    return torch.cat([torch.full((1,), size, dtype=torch.int64, device=device) for size in sizes])


def map_sizes(maps: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The height and width of each [B,C,H,W] map, and the number of cells in all the maps before it."""
    cells = [each.shape[2] * each.shape[3] for each in maps]
    device = maps[0].device
    return (
        size_vector([each.shape[2] for each in maps], device),
        size_vector([each.shape[3] for each in maps], device),
        size_vector([sum(cells[:level]) for level in range(len(maps))], device),
    )

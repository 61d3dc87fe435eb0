"""Greedy non-maximum suppression as a fixed point, so that its shapes are constant.

G independent groups of N boxes, each sorted by descending score.
"""

import math
import struct
from collections.abc import Iterator
from itertools import islice, pairwise

import torch
from torch import Tensor

from .boxes import areas


def overlap_matrix(boxes: Tensor, threshold: float, labels: Tensor | None = None) -> Tensor:
    """[G,N,4] -> bool [G,N,N]: box i comes before box j, shares its label, and overlaps it past the threshold."""
    columns = [boxes[..., side : side + 1] for side in range(4)] + [areas(boxes)]
    (x1, y1, x2, y2, area), (u1, v1, u2, v2, other_area) = columns, [each.transpose(1, 2) for each in columns]
    # One clamp is enough: a negative product is below every threshold.
    shared = (torch.minimum(x2, u2) - torch.maximum(x1, u1)).relu() * (torch.minimum(y2, v2) - torch.maximum(y1, v1))
    rank = torch.arange(boxes.shape[1], device=boxes.device)
    overlaps = (shared / (area + other_area - shared) > _float32_at_most(threshold)) & (rank[:, None] < rank)
    return overlaps if labels is None else overlaps & (labels[:, :, None] == labels[:, None, :])


def suppress(overlaps: Tensor, valid: Tensor, rounds: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Which boxes survive, bool [G,N], and whether the last round changed nothing, bool [G,1].

    After an odd number of rounds the survivors are a subset of greedy NMS's. FP16 is exact here, because
    all that counts is whether a sum of ones is zero.
    """
    before, after = islice(_rounds(overlaps, valid, dtype), rounds - 1, rounds + 1)
    return after[:, 0] > 0.5, (before - after).abs().amax(dim=2) < 0.5


def rounds_needed(overlaps: Tensor, valid: Tensor) -> int:
    """The first round that changes nothing, and so proves the result."""
    pairs = pairwise(_rounds(overlaps, valid, torch.float32))
    return next(number for number, (before, after) in enumerate(pairs, 1) if torch.equal(before, after))


def _rounds(overlaps: Tensor, valid: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    matrix = overlaps.to(dtype)
    keep = start = valid.to(dtype)[:, None]
    while True:
        yield keep
        keep = (start - keep @ matrix).relu()


def _float32_at_most(threshold: float) -> float:
    """torchvision compares an FP32 overlap with the threshold as a double. This gives the same answers in FP32."""
    nearest = struct.unpack("f", struct.pack("f", threshold))[0]
    return nearest if nearest <= threshold else nearest - 2.0 ** (math.frexp(threshold)[1] - 24)

"""Greedy non-maximum suppression as a fixed point, so that its shapes are constant.

G independent groups of N boxes, each sorted by descending score. Each round keeps the valid boxes that no box kept in
the round before overlaps. Odd rounds keep too few and even rounds too many, until they meet at greedy NMS.
"""

import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn2trt.static.boxes import areas
from frcnn2trt.static.ops import take_rows, top_k

FULL_ROUNDS = 4  # over all N boxes; even
# By default there is room for a quarter of the boxes to stay undecided, and some more.
_UNDECIDED_SHARE = 4
_SPARE_UNDECIDED = 128
_FEWEST_UNDECIDED = 256


class Group(NamedTuple):
    boxes: Tensor  # [G,N,4]
    valid: Tensor  # bool [G,N]
    labels: Tensor | None = None  # int32 [G,N]: a box suppresses only its own label


class Survivors(NamedTuple):
    keep: Tensor  # bool [G,N]: a subset of greedy NMS's
    exact: Tensor  # bool [G,1]: both budgets were enough, so it is all of them


class Needs(NamedTuple):
    rounds: int
    undecided: int


class Suppression(nn.Module):
    """`count` is N, `rounds` is odd, and `undecided` is the room for boxes that the full rounds leave open.

    The last rounds' matrix may be FP16, because all that counts is whether a sum of ones is zero.
    """

    def __init__(self, threshold: float, count: int, rounds: int, undecided: int | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.threshold = _float32_at_most(threshold)
        self.rounds = rounds
        self.dtype = dtype
        room = undecided or max(_FEWEST_UNDECIDED, 8 * math.ceil(count / _UNDECIDED_SHARE / 8) + _SPARE_UNDECIDED)
        # With little to save, one matrix serves every round.
        self.undecided = room if room < count and rounds > FULL_ROUNDS + 1 else None

    def forward(self, group: Group) -> Survivors:
        if self.undecided is None:
            before, after = self._last_two_rounds(group, self.rounds)
            return Survivors(after > 0.5, _unchanged(before, after))
        # No surely kept box overlaps an undecided one, so those can go on alone, in a far smaller matrix.
        suppressed_by = self._suppressed_by(group)
        surely = possibly = group.valid
        for _ in range(FULL_ROUNDS):
            # TensorRT fuses this into one kernel that reads a byte for each pair. A MatMul would read two or four.
            suppressed = (suppressed_by & possibly[:, None]).float().amax(dim=2)
            surely = possibly
            possibly = group.valid & (suppressed < 0.5)
        is_open = possibly.float() - surely.float()
        # Gather the open boxes in their order of score: the earlier a box, the higher its priority.
        priority, rows = top_k(is_open * torch.arange(is_open.shape[1], 0, -1, device=is_open.device), self.undecided)
        labels = None if group.labels is None else group.labels.gather(1, rows)
        rest = Group(take_rows(group.boxes, rows), priority > 0.5, labels)
        before, after = self._last_two_rounds(rest, self.rounds - FULL_ROUNDS)
        fitted = is_open.sum(dim=1, keepdim=True) < self.undecided + 0.5
        keep = surely.float().scatter(1, rows, surely.float().gather(1, rows) + after.float())
        return Survivors(keep > 0.5, _unchanged(before, after) & fitted)

    def needs(self, group: Group) -> Needs:
        """The least budgets that prove the result for these boxes."""
        matrix = self._suppressed_by(group, transposed=True).float()
        start = group.valid.float()[:, None]
        after = start
        rounds = 0
        undecided = 0
        while True:
            before = after
            after = (start - after @ matrix).relu()
            rounds = rounds + 1
            if rounds == FULL_ROUNDS:
                undecided = int((after - before).sum(dim=2).max())
            if torch.equal(before, after):
                return Needs(rounds, undecided)

    def _last_two_rounds(self, group: Group, rounds: int) -> tuple[Tensor, Tensor]:
        # Each round settles one more box at least. TensorRT-RTX unrolls products of under four boxes, and with more
        # rounds than they need, it does not finish.
        rounds = min(rounds, (group.valid.shape[1] + 1) | 1)
        matrix = self._suppressed_by(group, transposed=True).to(self.dtype)
        before = after = start = group.valid.to(self.dtype)[:, None]
        for _ in range(rounds):
            before, after = after, (start - after @ matrix).relu()
        return before.squeeze(1), after.squeeze(1)

    def _suppressed_by(self, group: Group, transposed: bool = False) -> Tensor:
        """bool [G,N,N]: box j comes before box i, shares its label, and their IoU is above the threshold."""
        columns = [group.boxes[..., side : side + 1] for side in range(4)] + [areas(group.boxes)]
        (x1, y1, x2, y2, area) = columns
        (u1, v1, u2, v2, other) = [each.transpose(1, 2) for each in columns]
        # One clamp is enough: a negative product is below every threshold.
        shared = (torch.minimum(x2, u2) - torch.maximum(x1, u1)).relu() * (
            torch.minimum(y2, v2) - torch.maximum(y1, v1)
        )
        # An invalid box's rank does not matter. Tying ranks to the data keeps an N×N constant out of the engine.
        rank = torch.arange(x1.shape[1], device=x1.device).float() * group.valid.float()
        in_order = rank[:, :, None] < rank[:, None] if transposed else rank[:, :, None] > rank[:, None]
        overlaps = (shared / (area + other - shared) > self.threshold) & in_order
        return overlaps if group.labels is None else overlaps & (group.labels[:, :, None] == group.labels[:, None])


def _unchanged(before: Tensor, after: Tensor) -> Tensor:
    return (before - after).abs().amax(dim=1, keepdim=True) < 0.5


def _float32_at_most(threshold: float) -> float:
    """torchvision compares an FP32 IoU with the threshold as a double. This gives the same answers in FP32."""
    nearest = struct.unpack("f", struct.pack("f", threshold))[0]
    return nearest if nearest <= threshold else nearest - 2.0 ** (math.frexp(threshold)[1] - 24)

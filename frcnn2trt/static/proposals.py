"""The region proposal network. B images, L levels, A anchors per cell, K candidates per level, R proposals.

Boxes are in the resized image's pixels.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import boxes as box_math
from .geometry import map_sizes, size_vector
from .ranking import DEAD, is_live, quotient, take_boxes, top_k
from .settings import ProposalSettings
from .suppression import overlap_matrix, suppress


class Proposed(NamedTuple):
    boxes: Tensor  # [B,R,4]
    live: Tensor  # [B,R]
    settled: Tensor  # [B,1]: suppression's budgets were enough


class Proposals(nn.Module):
    """`most_cells` is the size of the largest level at the largest input."""

    cell_anchors: Tensor

    def __init__(
        self, head: nn.Module, settings: ProposalSettings, most_cells: int, rounds: int, matrix_dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.head, self.settings, self.rounds, self.matrix_dtype = head, settings, rounds, matrix_dtype
        self.levels, self.anchors_per_cell = len(settings.cell_anchors), len(settings.cell_anchors[0])
        self.per_level = min(settings.pre_nms_top_n, most_cells * self.anchors_per_cell)
        self.count = min(settings.post_nms_top_n, self.levels * self.per_level)
        self.decode = box_math.Decoder(settings.coding)
        self.register_buffer("cell_anchors", torch.tensor(settings.cell_anchors).view(-1, 4))

    def forward(self, features: list[Tensor], batch: Tensor, bounds: Tensor) -> Proposed:
        objectness, deltas = self.head(features)
        logits, boxes, valid = self.candidates(objectness, deltas, batch, bounds)
        keep, settled = suppress(self.overlaps(boxes), valid, self.rounds, self.matrix_dtype)
        keep = keep.reshape(-1, self.levels * self.per_level)
        best, chosen = top_k(torch.where(keep, logits, DEAD), self.count)
        all_settled = settled.reshape(-1, self.levels).float().amin(dim=1, keepdim=True) > 0.5
        return Proposed(take_boxes(boxes, chosen), is_live(best), all_settled)

    def candidates(
        self, objectness: list[Tensor], deltas: list[Tensor], batch: Tensor, bounds: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each level's best anchors, decoded: logits [B,L*K], boxes [B,L*K,4], and which are valid [B*L,K]."""
        best = [self._best_of_level(level) for level in objectness]
        logits = torch.cat([values for values, _ in best], dim=1)
        indices = torch.stack([indices for _, indices in best], dim=1)
        anchors, chosen_deltas = self._look_up(indices, deltas, batch)
        boxes = box_math.clip(self.decode(chosen_deltas, anchors), bounds)
        valid = is_live(logits) & box_math.large_enough(boxes, self.settings.min_size)
        if self.settings.score_thresh > 0:
            valid = valid & (logits.sigmoid() >= self.settings.score_thresh)
        return logits, boxes, valid.reshape(-1, self.per_level)

    def overlaps(self, boxes: Tensor) -> Tensor:
        """Levels do not suppress each other, so each is a group: [B,L*K,4] -> [B*L,K,K]."""
        return overlap_matrix(boxes.reshape(-1, self.per_level, 4), self.settings.nms_thresh)

    def _best_of_level(self, objectness: Tensor) -> tuple[Tensor, Tensor]:
        """[B,A,H,W] -> logits and flat indices [B,K]. A level with fewer than K anchors is filled with dead rows."""
        anchors = math.prod(objectness.shape[1:])
        logits = objectness.reshape(-1, anchors).float()
        missing = self.per_level - anchors if isinstance(anchors, int) else self.per_level
        return top_k(functional.pad(logits, (0, missing), value=DEAD) if missing > 0 else logits, self.per_level)

    def _look_up(self, indices: Tensor, deltas: list[Tensor], batch: Tensor) -> tuple[Tensor, Tensor]:
        """The anchors and deltas, each [B,L*K,4], at flat indices [B,L,K]. No other anchor is ever computed."""
        height, width, cells_before = (size[:, None] for size in map_sizes(deltas))
        cells = height * width
        indices = torch.minimum(indices, cells * self.anchors_per_cell - 1)  # dead rows must stay in range
        anchor = quotient(indices, cells)
        cell = indices - anchor * cells
        row = quotient(cell, width)
        # torchvision's strides are padded size // grid size, which is not always the nominal stride.
        stride_y, stride_x = (
            size_vector([batch.shape[axis] // level.shape[axis] for level in deltas], batch.device)[:, None]
            for axis in (2, 3)
        )
        x, y = (cell - row * width) * stride_x, row * stride_y
        first_of_level = torch.arange(self.levels, device=indices.device)[:, None] * self.anchors_per_cell
        anchors = functional.embedding(first_of_level + anchor, self.cell_anchors) + torch.stack([x, y, x, y], 3)

        flat = torch.cat([level.reshape(-1, math.prod(level.shape[1:])) for level in deltas], dim=1)
        first = (cells_before * self.anchors_per_cell + anchor * cells) * 4 + cell
        positions = first[..., None] + cells[..., None] * torch.arange(4, device=indices.device)
        count = self.levels * self.per_level
        return anchors.reshape(-1, count, 4), flat.gather(1, positions.reshape(-1, count * 4)).reshape(-1, count, 4)

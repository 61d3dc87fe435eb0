"""Multi-scale RoIAlign. B images, R proposals, C channels, P×Q bins of S×S samples.

Proposals are in the resized image's pixels. Both poolers return [B*R,P,Q,C].
"""

import math
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import roi_align

from .boxes import areas
from .geometry import map_sizes
from .settings import PoolerSettings

# The gathered corners are the graph's largest tensor. Chunks keep it within TensorRT's 2^31, and bound the memory of
# runtimes that store it. Equal chunks of corners stay one kernel; chunks of proposals would each read the whole table.
MAX_CHUNK_ELEMENTS = 2**28
_LEVEL_MAPPER_EPS = 1e-6


class _Pooler(nn.Module):
    """Chooses each proposal's level, as torchvision's LevelMapper does."""

    smallest_areas: Tensor

    def __init__(self, settings: PoolerSettings, scales: list[float]) -> None:
        super().__init__()
        self.settings = settings
        finest, coarsest = (int(-math.log2(scale)) for scale in (scales[0], scales[-1]))
        # Maps of equal stride, as in the MobileNet models, leave all but the first unused.
        self.scales = scales[: coarsest - finest + 1]
        # Where the strides skip a power of two, the largest boxes get a level with no map, and pool zeros.
        self.levels_lack_maps = coarsest - finest >= len(scales)
        sides = [
            settings.canonical_scale * 2 ** (level - settings.canonical_level - _LEVEL_MAPPER_EPS)
            for level in range(finest + 1, min(coarsest, finest + len(scales)) + 1)
        ]
        self.register_buffer("smallest_areas", torch.tensor([side**2 for side in sides]))

    def level_of(self, proposals: Tensor) -> Tensor:
        """[B,R,4] -> int64 [B,R,1]"""
        if not len(self.smallest_areas):
            return torch.zeros_like(proposals[..., :1], dtype=torch.int64)
        return (areas(proposals) >= self.smallest_areas).float().sum(dim=2, keepdim=True).long()


class GatherPooler(_Pooler):
    """All levels form one [positions,C] table. A bin is one weighted sum of its samples' corners."""

    level_scales: Tensor

    def __init__(self, settings: PoolerSettings, scales: list[float], max_batch: int, dtype: torch.dtype) -> None:
        super().__init__(settings, scales)
        self.max_batch, self.dtype = max_batch, dtype
        self.register_buffer("level_scales", torch.tensor(self.scales))

    def forward(self, features: list[Tensor], proposals: Tensor) -> Tensor:
        features = features[: len(self.scales)]
        channels, count = features[0].shape[1], proposals.shape[1]
        maps = [each.to(self.dtype).permute(0, 2, 3, 1) for each in features]
        table = torch.cat([each.reshape(-1, each.shape[1] * each.shape[2], channels) for each in maps], dim=1)
        rows, weights = self._corners(features, proposals, table.shape[1])
        table = table.reshape(-1, channels)

        bins, corners = rows.shape[2:]
        fitting = max(1, MAX_CHUNK_ELEMENTS // (self.max_batch * count * bins * channels))
        at_once = max(size for size in range(1, corners + 1) if size <= fitting and corners % size == 0)
        chunks = [slice(start, start + at_once) for start in range(0, corners, at_once)]
        # TensorRT fuses this into one kernel that stores no corners. A MatMul, faster on a CPU, stores them all.
        sums = ((functional.embedding(rows[..., each], table) * weights[..., each, :]).sum(dim=3) for each in chunks)
        return reduce(torch.add, sums).reshape(-1, *self.settings.output_size, channels)

    def _corners(self, features: list[Tensor], proposals: Tensor, cells_per_image: int) -> tuple[Tensor, Tensor]:
        """Each bin's table rows [B,R,P*Q,4*S*S] and their weights [B,R,P*Q,4*S*S,1]."""
        level = self.level_of(proposals)
        has_map = level < len(self.scales)
        level = level.clamp(max=len(self.scales) - 1) if self.levels_lack_maps else level
        scale, height, width, cells_before = (
            functional.embedding(level, each[:, None]).reshape(-1, proposals.shape[1], 1)
            for each in (self.level_scales, *map_sizes(features))
        )
        box = proposals * scale
        bins_y, bins_x = self.settings.output_size
        y, weight_y = self._along_axis(box[..., 1:2], box[..., 3:4], height, bins_y)
        x, weight_x = self._along_axis(box[..., 0:1], box[..., 2:3], width, bins_x)
        if self.levels_lack_maps:
            weight_y = weight_y * has_map[..., None]

        image_start = torch.arange(proposals.shape[0], device=proposals.device)[:, None, None] * cells_per_image
        row_start = (image_start + cells_before).int()[..., None] + y * width.int()[..., None]
        shape = (-1, proposals.shape[1], bins_y * bins_x)
        corners = 4 * self.settings.sampling_ratio**2
        rows = row_start[:, :, :, None, :, None] + x[:, :, None, :, None, :]
        weights = weight_y[:, :, :, None, :, None] * weight_x[:, :, None, :, None, :]
        return rows.reshape(*shape, corners), weights.to(self.dtype).reshape(*shape, corners, 1)

    def _along_axis(self, start: Tensor, end: Tensor, cells: Tensor, bins: int) -> tuple[Tensor, Tensor]:
        """The cells that each bin reads along one axis, and their weights: [B,R,1] -> [B,R,bins,2*S] twice."""
        samples = self.settings.sampling_ratio
        steps = ((torch.arange(bins * samples, device=start.device).float() + 0.5) / samples).reshape(bins, samples)
        bin_size = (end - start).clamp(min=1.0) / bins  # aligned=False: a box is at least one cell wide
        position = start[..., None] + steps * bin_size[..., None]
        size = cells.float()[..., None]
        share = (position <= size).float() / samples  # zero past the border; clipping has ruled out negatives
        position = torch.minimum(position, size - 1)
        low = position.floor()
        high_weight = (position - low) * share
        indices = torch.cat([low, low + 1], dim=3).int()
        # Clamped as integers, so that even a NaN reads inside the table.
        indices = torch.minimum(indices.clamp(min=0), cells.int()[..., None] - 1)
        return indices, torch.cat([share - high_weight, high_weight], dim=3)


class NativePooler(_Pooler):
    """ONNX RoiAlign on every level, of which each proposal keeps its own."""

    def forward(self, features: list[Tensor], proposals: Tensor) -> Tensor:
        image = torch.arange(proposals.shape[0], device=proposals.device).float()[:, None, None]
        rois = torch.cat([image + torch.zeros_like(proposals[..., :1]), proposals], dim=2).reshape(-1, 5)
        level = self.level_of(proposals).reshape(-1, 1, 1, 1)
        pooled = proposals.new_zeros(())
        for index, (feature, scale) in enumerate(zip(features, self.scales, strict=False)):
            # FP32, because the operator's boxes must have the features' type.
            aligned = roi_align(feature.float(), rois, self.settings.output_size, scale, self.settings.sampling_ratio)
            pooled = torch.where(level == index, aligned, pooled)
        return pooled.permute(0, 2, 3, 1)

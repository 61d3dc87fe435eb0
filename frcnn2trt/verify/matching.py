"""Pairing one image's detections with torchvision's, one to one."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import box_iou

from frcnn2trt.runtime.feed import Detections

MIN_OVERLAP = 0.5


@dataclass(frozen=True)
class Tolerance:
    """A box may be off by `box_px`, or by `box_share` of its longer side if that is more."""

    box_px: float
    box_share: float
    score: float
    unmatched_share: float
    rounded: bool  # lower precision, in which some decisions are expected to tip

    def unmatched_allowed(self, reference_count: int) -> int:
        share = self.unmatched_share * reference_count
        # Tipped decisions come by chance, so a small sample gets two standard deviations of room.
        return max(1, int(share + 2 * math.sqrt(share) if self.rounded else share))


# docs/verification.md has the measurements behind these.
TOLERANCES = {
    "fp32": Tolerance(box_px=0.01, box_share=1e-5, score=1e-4, unmatched_share=0.002, rounded=False),
    "fp16": Tolerance(box_px=1.0, box_share=0.01, score=0.02, unmatched_share=0.05, rounded=True),
    "int8": Tolerance(box_px=4.0, box_share=0.1, score=0.15, unmatched_share=0.2, rounded=True),
}


@dataclass(frozen=True)
class Pairing:
    """Indices into the reference's detections and ours."""

    pairs: Tensor  # [P,2]
    box_errors: Tensor  # [P]: the largest of the four coordinates' errors, in pixels
    score_errors: Tensor  # [P]
    within: Tensor  # [P]: both errors are within the tolerance
    missing: list[int]
    extra: list[int]


def pair_up(reference: Detections, ours: Detections, tolerance: Tolerance) -> Pairing:
    """Pairs within the tolerance are taken first, then the rest by descending overlap."""
    overlaps = box_iou(reference["boxes"], ours["boxes"]).nan_to_num(0)
    box_errors = (reference["boxes"][:, None] - ours["boxes"]).abs().amax(dim=2)
    score_errors = (reference["scores"][:, None] - ours["scores"]).abs()
    longer_side = (reference["boxes"][:, 2:] - reference["boxes"][:, :2]).amax(dim=1, keepdim=True)
    close = box_errors <= (longer_side * tolerance.box_share).clamp(min=tolerance.box_px)
    within = close & (score_errors <= tolerance.score)
    possible = ((reference["labels"][:, None] == ours["labels"]) & (close | (overlaps >= MIN_OVERLAP))).nonzero()
    order = (overlaps + within)[possible[:, 0], possible[:, 1]].argsort(descending=True, stable=True)

    missing, extra = set(range(len(reference["scores"]))), set(range(len(ours["scores"])))
    chosen = []
    for theirs, mine in possible[order].tolist():
        if theirs in missing and mine in extra:
            chosen.append((theirs, mine))
            missing.remove(theirs)
            extra.remove(mine)
    pairs = torch.tensor(chosen, dtype=torch.int64).view(-1, 2)
    at = (pairs[:, 0], pairs[:, 1])
    return Pairing(pairs, box_errors[at], score_errors[at], within[at], sorted(missing), sorted(extra))

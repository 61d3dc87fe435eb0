"""Pairing one image's detections with torchvision's, one to one."""

from dataclasses import dataclass

import numpy as np

from frcnn2trt.spec.kinds.boxes import Boxes, overlaps, sides
from frcnn2trt.spec.kinds.kind import Detections
from frcnn2trt.verify.tolerances import Tolerance

MIN_OVERLAP = 0.5


@dataclass(frozen=True)
class Pairing:
    """P pairs, as indices into the reference's detections and ours."""

    theirs: np.ndarray  # [P]
    ours: np.ndarray  # [P]
    box_errors: np.ndarray  # [P]
    score_errors: np.ndarray  # [P]
    within: np.ndarray  # [P]: both errors are within the tolerance
    missing: list[int]
    extra: list[int]


def pair_up(reference: Detections, ours: Detections, tolerance: Tolerance) -> Pairing:
    """Pairs within the tolerance are taken first, then the rest by descending overlap."""
    shared = overlaps(reference["boxes"], ours["boxes"])
    box_errors = Boxes().errors({"boxes": reference["boxes"][:, None]}, ours)
    score_errors = np.abs(reference["scores"][:, None] - ours["scores"])
    longer_side = sides(reference["boxes"]).max(axis=1, keepdims=True)
    close = box_errors <= np.maximum(longer_side * tolerance.box_share, tolerance.box_px)
    within = close & (score_errors <= tolerance.score)
    possible = np.argwhere((reference["labels"][:, None] == ours["labels"]) & (close | (shared >= MIN_OVERLAP)))
    order = np.argsort(-(shared + within)[possible[:, 0], possible[:, 1]], kind="stable")

    missing, extra = set(range(len(reference["scores"]))), set(range(len(ours["scores"])))
    chosen = []
    for theirs, mine in possible[order].tolist():
        if theirs in missing and mine in extra:
            chosen.append((theirs, mine))
            missing.remove(theirs)
            extra.remove(mine)
    rows, columns = np.array(chosen, np.int64).reshape(-1, 2).T
    at = (rows, columns)
    return Pairing(rows, columns, box_errors[at], score_errors[at], within[at], sorted(missing), sorted(extra))


def without_neighbour(found: Detections, others: Detections, overlap: float, score_gap: float) -> np.ndarray:
    """Which of `found` have nothing in `others` of their class, that overlaps them so much, and of such a score."""
    near = (overlaps(found["boxes"], others["boxes"]) >= overlap) & (found["labels"][:, None] == others["labels"])
    return ~(near & (np.abs(found["scores"][:, None] - others["scores"]) <= score_gap)).any(axis=1)

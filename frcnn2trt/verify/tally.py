"""One artefact's agreement with torchvision, summed over any number of images in bounded memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from frcnn2trt.data.images import Picture
from frcnn2trt.spec.kinds.kind import Detections
from frcnn2trt.verify.drift import Drift

MAX_LISTED = 1000
WORST_IMAGES = 6
FAINT_WITNESSES = 3  # this many lost boxes, all fainter than any that an artefact gives, show a raised threshold
# Errors are counted by decade: below 1e-7, from 1e-7 to 1e-6, and so on up to 100 and above.
DECADES = tuple(range(-7, 3))


class Sample(NamedTuple):
    """One image's results from torchvision."""

    picture: Picture  # as both sides saw it
    expected: Detections
    runners_up: Detections  # those that its score threshold or its count cut off


@dataclass(frozen=True)
class Unmatched:
    image: str
    kind: str  # missing, extra, outside tolerance, or another kind of output that differs
    label: int
    score: float
    box: list[float]


class Badness(NamedTuple):
    unmatched: int
    box_error: float


@dataclass(frozen=True)
class Example:
    """One image with both sets of results. The picture is a thumbnail; `size` is that of the boxes' pixels."""

    name: str
    thumbnail: Image.Image
    size: tuple[int, int]
    reference: Detections
    ours: Detections
    badness: Badness


@dataclass
class ClassTally:
    reference: int = 0
    unmatched: int = 0
    confident: int = 0  # of torchvision's
    lost: int = 0  # confident ones of which the artefact has no trace
    invented: int = 0  # the artefact's confident ones of which torchvision has no trace


@dataclass
class PartTally:
    """Masks, keypoints or vectors, compared on the matched boxes."""

    compared: int = 0
    outside: int = 0
    outside_by_part: list[int] = field(default_factory=list)  # one count for each keypoint
    worst_error: float = 0.0


@dataclass
class Tally:
    runtime: str
    reference: int = 0
    detections: int = 0
    matched: int = 0
    outside_tolerance: int = 0
    missing: int = 0
    extra: int = 0
    borderline: int = 0  # excused at the score threshold, or at the end of a full list
    faint_lost: int = 0  # those of them that are at the threshold
    faint_gained: int = 0
    unmatched: int = 0
    duplicates: int = 0  # boxes that suppression should have removed
    below_threshold: int = 0
    lowest_score: float = 1.0
    lowest_lost: list[float] = field(default_factory=list)  # the lowest scores, clear of the threshold, that it lacks
    worst_box_error: float = 0.0  # of the matched pairs
    worst_score_error: float = 0.0
    worst_paired_box_error: float = 0.0  # of all pairs, those outside the tolerance included
    worst_paired_score_error: float = 0.0
    box_errors_by_decade: list[int] = field(default_factory=lambda: [0] * (len(DECADES) + 1))
    score_errors_by_decade: list[int] = field(default_factory=lambda: [0] * (len(DECADES) + 1))
    by_label: dict[int, ClassTally] = field(default_factory=dict)
    drift: dict[str, Drift] = field(default_factory=dict)
    parts: dict[str, PartTally] = field(default_factory=dict)
    listed: list[Unmatched] = field(default_factory=list)
    worst: list[Example] = field(default_factory=list, repr=False)

    def list_rows(self, image: str, kind: str, found: Detections, rows: np.ndarray) -> None:
        self.listed += [
            Unmatched(image, kind, int(found["labels"][i]), float(found["scores"][i]), found["boxes"][i].tolist())
            for i in rows[: MAX_LISTED - len(self.listed)]
        ]

"""One artefact's agreement with torchvision, summed over any number of images in bounded memory."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from PIL import Image

from frcnn2trt.runtime.feed import Detections, size_of
from frcnn2trt.runtime.images import Picture, to_pil
from frcnn2trt.verify.matching import Pairing, Tolerance, pair_up

Kind = Literal["missing", "extra", "outside tolerance"]

MAX_LISTED = 1000
WORST_IMAGES = 6
# Errors are counted by decade: below 1e-7, from 1e-7 to 1e-6, and so on up to 100 and above.
DECADES = tuple(range(-7, 3))


@dataclass(frozen=True)
class Unmatched:
    image: str
    kind: Kind
    label: int
    score: float
    box: list[float]


@dataclass(frozen=True)
class Example:
    """One image with both sets of boxes. The picture is a thumbnail; `size` is that of the boxes' pixels."""

    name: str
    thumbnail: Image.Image
    size: tuple[int, int]
    reference: Detections
    ours: Detections
    badness: tuple[int, float]  # unmatched detections, then the worst box error


@dataclass
class Tally:
    runtime: str
    detections: int = 0
    matched: int = 0
    outside_tolerance: int = 0
    missing: int = 0
    extra: int = 0
    borderline: int = 0
    unmatched: int = 0
    worst_box_error: float = 0.0  # of the matched pairs
    worst_score_error: float = 0.0
    worst_paired_box_error: float = 0.0  # of all pairs, those outside the tolerance included
    worst_paired_score_error: float = 0.0
    box_errors_by_decade: list[int] = field(default_factory=lambda: [0] * (len(DECADES) + 1))
    score_errors_by_decade: list[int] = field(default_factory=lambda: [0] * (len(DECADES) + 1))
    listed: list[Unmatched] = field(default_factory=list)
    worst: list[Example] = field(default_factory=list, repr=False)

    def add(self, picture: Picture, reference: Detections, ours: Detections, tolerance: Tolerance, cut: float) -> int:
        """Returns this image's unmatched count. `cut` is the score below which torchvision reports nothing."""
        pairing = pair_up(reference, ours, tolerance)
        floor = cut + tolerance.score if tolerance.rounded else -1.0
        missing = [index for index in pairing.missing if reference["scores"][index] > floor]
        extra = [index for index in pairing.extra if ours["scores"][index] > floor]
        outside = pairing.pairs[~pairing.within, 0].tolist()
        # One tipped decision can both drop a box and let another in. That counts once.
        unmatched = len(outside) + max(len(missing), len(extra))

        self.detections += len(ours["scores"])
        self.matched += int(pairing.within.sum())
        self.outside_tolerance += len(outside)
        self.missing += len(missing)
        self.extra += len(extra)
        self.borderline += len(pairing.missing) + len(pairing.extra) - len(missing) - len(extra)
        self.unmatched += unmatched
        self._count_errors(pairing)
        self._list(picture.name, "missing", reference, missing)
        self._list(picture.name, "extra", ours, extra)
        self._list(picture.name, "outside tolerance", reference, outside)
        self._keep_if_worst(picture, reference, ours, (unmatched, max(pairing.box_errors.tolist(), default=0.0)))
        return unmatched

    def _count_errors(self, pairing: Pairing) -> None:
        self.worst_box_error = max([self.worst_box_error, *pairing.box_errors[pairing.within].tolist()])
        self.worst_score_error = max([self.worst_score_error, *pairing.score_errors[pairing.within].tolist()])
        self.worst_paired_box_error = max([self.worst_paired_box_error, *pairing.box_errors.tolist()])
        self.worst_paired_score_error = max([self.worst_paired_score_error, *pairing.score_errors.tolist()])
        for counts, errors in (
            (self.box_errors_by_decade, pairing.box_errors),
            (self.score_errors_by_decade, pairing.score_errors),
        ):
            for decade in np.digitize(errors.numpy(), 10.0 ** np.array(DECADES)):
                counts[decade] += 1

    def _list(self, image: str, kind: Kind, found: Detections, indices: list[int]) -> None:
        self.listed += [
            Unmatched(image, kind, int(found["labels"][i]), float(found["scores"][i]), found["boxes"][i].tolist())
            for i in indices[: MAX_LISTED - len(self.listed)]
        ]

    def _keep_if_worst(
        self, picture: Picture, reference: Detections, ours: Detections, badness: tuple[int, float]
    ) -> None:
        if len(self.worst) == WORST_IMAGES and badness <= self.worst[-1].badness:
            return
        thumbnail = to_pil(picture.pixels)
        thumbnail.thumbnail((960, 960))
        example = Example(picture.name, thumbnail, size_of(picture.pixels), reference, ours, badness)
        self.worst = sorted([*self.worst, example], key=lambda each: each.badness, reverse=True)[:WORST_IMAGES]

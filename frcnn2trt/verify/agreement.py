"""Comparing one artefact's detections with torchvision's, image by image."""

import numpy as np

from frcnn2trt.data.drawing import to_pil
from frcnn2trt.runtime.feed import size_of
from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.kinds.boxes import overlaps, sides
from frcnn2trt.spec.kinds.kind import Detections, select
from frcnn2trt.static.settings import DetectionSettings
from frcnn2trt.verify.drift import DriftMeter
from frcnn2trt.verify.matching import MIN_OVERLAP, Pairing, pair_up, without_neighbour
from frcnn2trt.verify.tally import (
    DECADES,
    FAINT_WITNESSES,
    WORST_IMAGES,
    Badness,
    ClassTally,
    Example,
    PartTally,
    Sample,
    Tally,
)
from frcnn2trt.verify.tolerances import TOLERANCES

CONFIDENT = 0.5
_TRACE_OVERLAP, _TRACE_SCORE_GAP = 0.3, 0.4  # what is left of a confident box when suppression tips another way
_CLEAR_OF_THRESHOLD, _TIED = 1.5, 1e-6
_ARITHMETIC = 1e-3  # room for FP32 in an overlap of rescaled boxes


class Agreement:
    def __init__(self, runtime: str, contract: Contract, settings: DetectionSettings) -> None:
        self._tally, self._drift = Tally(runtime), DriftMeter()
        self._contract, self._settings, self._tolerance = contract, settings, TOLERANCES[contract.precision]

    def add(self, sample: Sample, ours: Detections) -> int:
        """Returns this image's unmatched count."""
        tally, theirs, name = self._tally, sample.expected, sample.picture.name
        pairing = pair_up(theirs, ours, self._tolerance)
        missing, extra = self._unexcused(sample, ours, pairing)
        outside = pairing.theirs[~pairing.within]
        # One tipped decision can both drop a box and let another in. That counts once.
        unmatched = len(outside) + max(len(missing), len(extra))

        tally.reference += len(theirs["scores"])
        tally.detections += len(ours["scores"])
        tally.matched += int(pairing.within.sum())
        tally.outside_tolerance += len(outside)
        tally.missing += len(missing)
        tally.extra += len(extra)
        tally.borderline += len(pairing.missing) + len(pairing.extra) - len(missing) - len(extra)
        tally.unmatched += unmatched
        tally.list_rows(name, "missing", theirs, missing)
        tally.list_rows(name, "extra", ours, extra)
        tally.list_rows(name, "outside tolerance", theirs, outside)

        self._count_errors(pairing)
        self._count_by_class(sample, ours, outside, missing, extra)
        self._count_impossible(ours)
        self._note_faintest(theirs["scores"][pairing.missing], ours)
        self._drift.add(select(theirs, pairing.theirs), select(ours, pairing.ours))
        unmatched += self._compare_parts(name, theirs, ours, pairing)
        self._keep_if_worst(sample, ours, Badness(unmatched, float(pairing.box_errors.max(initial=0))))
        return unmatched

    def result(self) -> Tally:
        self._tally.drift = self._drift.estimates()
        return self._tally

    def _unexcused(self, sample: Sample, ours: Detections, pairing: Pairing) -> tuple[np.ndarray, np.ndarray]:
        """The missing and the extra boxes that rounding a score across the cut cannot explain."""
        missing, extra = np.array(pairing.missing, int), np.array(pairing.extra, int)
        if not self._tolerance.rounded:
            return missing, extra
        margin, scores = self._tolerance.score, sample.expected["scores"][missing]
        floor = self._settings.score_thresh + margin
        excused_missing, excused_extra = scores <= floor, ours["scores"][extra] <= floor
        self._tally.faint_lost += int(excused_missing.sum())
        self._tally.faint_gained += int(excused_extra.sum())
        # At the end of a full list, a newcomer is excused only if torchvision saw it too. It pushes one box off.
        runners_up = ~without_neighbour(select(ours, extra), sample.runners_up, MIN_OVERLAP, margin) & ~excused_extra
        if self._is_full(ours):
            at_the_end = np.flatnonzero(~excused_missing & (scores <= ours["scores"][-1] + margin))
            excused_missing[at_the_end[::-1][: runners_up.sum()]] = True
        return missing[~excused_missing], extra[~(excused_extra | runners_up)]

    def _is_full(self, found: Detections) -> bool:
        return len(found["scores"]) == self._settings.detections_per_img

    def _count_by_class(
        self, sample: Sample, ours: Detections, outside: np.ndarray, missing: np.ndarray, extra: np.ndarray
    ) -> None:
        theirs = sample.expected
        seen = {key: np.concatenate([theirs[key], more]) for key, more in sample.runners_up.items()}
        # A box that ties with the last of a full list may simply have been cut off.
        cut = ours["scores"][-1] + _TIED if self._is_full(ours) else -1
        gone = missing[theirs["scores"][missing] > cut]
        lost, invented = _traceless(select(theirs, gone), ours), _traceless(select(ours, extra), seen)
        for label in {*theirs["labels"].tolist(), *ours["labels"].tolist()}:
            entry, of_class = self._tally.by_label.setdefault(label, ClassTally()), theirs["labels"] == label
            lone = max(of_class[missing].sum(), (ours["labels"][extra] == label).sum())
            entry.reference += int(of_class.sum())
            entry.unmatched += int(of_class[outside].sum() + lone)
            entry.confident += int((theirs["scores"][of_class] >= CONFIDENT).sum())
            entry.lost += int((lost == label).sum())
            entry.invented += int((invented == label).sum())

    def _count_impossible(self, ours: Detections) -> None:
        """Overlaps and thresholds are FP32 in every precision, so these need no tolerance."""
        self._tally.duplicates += duplicate_count(ours, self._settings.nms_thresh)
        self._tally.below_threshold += int((ours["scores"] < np.float32(self._settings.score_thresh)).sum())

    def _note_faintest(self, lost: np.ndarray, ours: Detections) -> None:
        tally = self._tally
        tally.lowest_score = min([tally.lowest_score, *ours["scores"].tolist()])
        if not self._is_full(ours):
            clear = lost[lost > _CLEAR_OF_THRESHOLD * self._settings.score_thresh]
            tally.lowest_lost = sorted([*tally.lowest_lost, *clear.tolist()])[:FAINT_WITNESSES]

    def _count_errors(self, pairing: Pairing) -> None:
        tally, boxes, scores = self._tally, pairing.box_errors, pairing.score_errors
        tally.worst_box_error = max([tally.worst_box_error, *boxes[pairing.within].tolist()])
        tally.worst_score_error = max([tally.worst_score_error, *scores[pairing.within].tolist()])
        tally.worst_paired_box_error = max([tally.worst_paired_box_error, *boxes.tolist()])
        tally.worst_paired_score_error = max([tally.worst_paired_score_error, *scores.tolist()])
        for counts, errors in ((tally.box_errors_by_decade, boxes), (tally.score_errors_by_decade, scores)):
            for decade in np.digitize(errors, 10.0 ** np.array(DECADES)):
                counts[decade] += 1

    def _compare_parts(self, name: str, theirs: Detections, ours: Detections, pairing: Pairing) -> int:
        """Returns how many of the matched boxes have a part outside its tolerance."""
        rows, differing = pairing.theirs[pairing.within], 0
        longer_sides = sides(theirs["boxes"][rows]).max(axis=1, keepdims=True)
        for kind in self._contract.kinds[1:]:
            errors = kind.errors(select(theirs, rows), select(ours, pairing.ours[pairing.within]))
            errors, limit = errors[:, None] if errors.ndim == 1 else errors, self._tolerance.parts[kind.name]
            outside = ~(errors <= np.maximum(limit.error, limit.box_share * longer_sides))
            part = self._tally.parts.setdefault(kind.name, PartTally())
            part.compared += errors.size
            part.outside += int(outside.sum())
            part.outside_by_part = (outside.sum(axis=0) + (part.outside_by_part or 0)).tolist()
            part.worst_error = max(part.worst_error, float(errors.max(initial=0)))
            wrong_rows = rows[outside.any(axis=1)]
            self._tally.list_rows(name, kind.name, theirs, wrong_rows)
            differing += len(wrong_rows)
        return differing

    def _keep_if_worst(self, sample: Sample, ours: Detections, badness: Badness) -> None:
        worst, (name, frame) = self._tally.worst, sample.picture
        if len(worst) == WORST_IMAGES and badness <= worst[-1].badness:
            return
        thumbnail = to_pil(frame)
        thumbnail.thumbnail((960, 960))
        example = Example(name, thumbnail, size_of(frame), sample.expected, ours, badness)
        worst[:] = sorted([*worst, example], key=lambda each: each.badness, reverse=True)[:WORST_IMAGES]


def duplicate_count(found: Detections, nms_thresh: float) -> int:
    crowded = overlaps(found["boxes"], found["boxes"]) > nms_thresh + _ARITHMETIC
    return int(np.triu(crowded & (found["labels"][:, None] == found["labels"]), 1).any(axis=0).sum())


def _traceless(lone: Detections, others: Detections) -> np.ndarray:
    """The labels of the confident ones that the other side has nothing like."""
    alone = without_neighbour(lone, others, _TRACE_OVERLAP, _TRACE_SCORE_GAP)
    return lone["labels"][alone & (lone["scores"] >= CONFIDENT)]

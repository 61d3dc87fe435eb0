"""Comparing a converted model with what the user's own code predicted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from frcnn2trt.base.errors import counted
from frcnn2trt.data.annotations import Annotations
from frcnn2trt.data.images import ImageFiles, NamedImage
from frcnn2trt.data.results import Results
from frcnn2trt.judge.agreement import CONFIDENT, compare, thumbnail_of
from frcnn2trt.judge.checks import blind_spots, disagreements
from frcnn2trt.judge.expected import (
    NOISE_LIMIT,
    Rounding,
    closeness,
    differences_in_kind,
    likely_causes,
    noise_tolerance,
)
from frcnn2trt.judge.failures import Failure, FailureKind
from frcnn2trt.judge.match_stats import MatchStats
from frcnn2trt.judge.pixel_fit import PixelChange, fit_pixels, residuals_of
from frcnn2trt.judge.sources import Detect, EncodedMasks, Recording, as_objects, record
from frcnn2trt.judge.tolerances import TOLERANCES, Tolerance
from frcnn2trt.spec.contract import Contract, Cutoffs
from frcnn2trt.spec.kinds.keypoints import Keypoints
from frcnn2trt.spec.kinds.kind import Kind
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.report import MODEL, TORCHVISION, AgainstPredictions, Proof, Report

_MOST_PROBED = 8  # images
_ENOUGH_TO_PROBE = 150  # detections
_DECODER_LEVELS = 2  # the most by which a simulated decoder moves a pixel, beside its colours
_PAST_ANY_DECODER = 3 / 255  # a change of all pixels
_CLEAR_GAIN = 0.75  # of the error that is left
_HALF_PRECISION = 4e-4  # of an image's side: what a GPU under autocast may round a coordinate by


def as_recording(results: Results, contract: Contract, annotations: Annotations | None) -> tuple[Recording, str | None]:
    """The file as a source of detections, and a note if its labels had to be mapped."""
    labels, note = results.labels_by_category(contract, annotations)
    every_row = [row for rows in results.rows.values() for row in rows]
    has_masks = all(row.segmentation for row in every_row)
    lengths = {len(row.keypoints or ()) for row in every_row}
    keypoints = lengths.pop() // 3 if len(lengths) == 1 and min(lengths) % 3 == 0 else 0
    recording = Recording(results.path.name)
    for name, rows in results.rows.items():
        boxes = np.array([row.bbox for row in rows], float).reshape(-1, 4)
        found = {
            "boxes": np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1),
            "labels": np.array([labels[str(row.category_id)] for row in rows], np.int64),
            "scores": np.array([row.score for row in rows], float),
        }
        if has_masks:
            found["segmentation"] = as_objects([row.segmentation for row in rows])
        if keypoints:
            found["keypoints"] = np.array([row.keypoints for row in rows], float).reshape(-1, keypoints, 3)
            found["keypoints"][..., 2] = found["keypoints"][..., :2].any(axis=2)  # COCO puts a hidden one at 0, 0
        recording.add(name, results.sizes[name], found)
    return recording, note


def add_expected(
    report: Report,
    evidence: Evidence,
    sides: Mapping[str, Recording],
    detect: Detect,
    contract: Contract,
    cutoffs: Cutoffs,
) -> None:
    """Judge every side against the file. The first is the most exact one, and `detect` runs it again."""
    assert evidence.expected is not None
    assert evidence.files is not None
    results = evidence.expected
    file, note = as_recording(results, contract, evidence.dataset.annotations if evidence.dataset else None)
    check = _Check(file, Rounding.of(file, results.has_polygons), evidence.files, detect, contract, cutoffs)
    first = next(iter(sides))
    tolerance, is_exact, problems = check.tolerance_for(sides[first], _precision(first, contract))
    all_stats = {}
    tolerances = {}
    for name, recording in sides.items():
        own = _with_precision(tolerance, _precision(name, contract)) if name != first else tolerance
        tolerances[name] = own
        all_stats[name] = check.stats(recording, own)
        found = [each.partition(": ")[2] for each in disagreements(name, all_stats[name], own, contract.classes)]
        if name == first and (found or problems):
            causes = [*problems, *likely_causes(file, check.file_rounding.applied_to(recording), contract.classes)]
            if report.stretched:
                causes.append("The graph stretches these images to its fixed size. Try input.size: any.")
            message = " ".join([f"{name} does not match {file.title}{':' if found else '.'}", *found[:2], *causes])
            report.failures.append(Failure(FailureKind.EXPECTED, message))
        elif found and not any(each.kind == FailureKind.EXPECTED and not each.artefact for each in report.failures):
            report.failures.append(
                Failure(FailureKind.EXPECTED, f"{name} does not match {file.title}: {found[0]}", name)
            )
    _add_thumbnails(list(all_stats.values())[-1], evidence.files, contract)
    inferred = [*check.inferred(), *([note] if note else [])]
    report.expected = AgainstPredictions(file.title, all_stats, tolerances, inferred, is_exact)
    if not any(each.kind == FailureKind.EXPECTED for each in report.failures):
        report.proof = Proof.PREDICTIONS
        report.caveats += check.caveats(sides[first], is_exact, _precision(first, contract))
        spots = blind_spots(all_stats[first], replace(tolerance, rounded=False), contract.names_by_label)
        report.caveats += [spot.replace("detections", f"detections in {file.title}", 1) for spot in spots]
    if results.written_by_predict:
        report.caveats.append(
            f"{file.title} looks written by `frcnn2trt predict`. It then shows only that this model matches that one."
        )


@dataclass
class _Check:
    file: Recording
    file_rounding: Rounding
    images: ImageFiles
    detect: Detect
    contract: Contract
    model_cutoffs: Cutoffs

    @cached_property
    def parts(self) -> list[Kind]:
        """Those that both the file and the graph have."""
        has_masks = self.contract.mask_size and self.file.has("segmentation")
        count = self.file.joined("keypoints").shape[1] if self.file.has("keypoints") else None
        keypoints = [Keypoints(count)] if count and count == self.contract.keypoints else []
        return [*([EncodedMasks()] if has_masks else []), *keypoints]

    @cached_property
    def probed(self) -> list[NamedImage]:
        """A few images with many detections, to run again with changed pixels."""
        names = []
        total = 0
        for name in sorted(self.file.found, key=lambda name: -len(self.file.found[name]["scores"]))[:_MOST_PROBED]:
            if total < _ENOUGH_TO_PROBE:
                names.append(name)
                total += len(self.file.found[name]["scores"])
        return list(self.images.named(names).read(self.contract.pixels))

    def stats(self, side: Recording, tolerance: Tolerance) -> MatchStats:
        return compare(
            self.file,
            self.file_rounding.applied_to(side),
            tolerance,
            self.file_rounding.cutoffs(self.model_cutoffs),
            self.parts,
        )

    def tolerance_for(self, side: Recording, precision: str) -> tuple[Tolerance, bool, list[str]]:
        """The tolerance that the file calls for, whether `side` is exact, and the differences that are no noise."""
        file_rounding = self.file_rounding
        ours = self.file_rounding.applied_to(side)
        problems = list(differences_in_kind(self.file, ours, self.model_cutoffs))
        rounding = _with_precision(file_rounding.tolerance(self.file), precision)
        seen = closeness(self.file, ours)
        within_rounding = seen.pixels <= 0.005 + 1.5 * file_rounding.box_step  # some code truncates
        agrees = not disagreements("", self.stats(side, rounding), rounding, self.contract.classes)
        if within_rounding and agrees:
            return rounding, True, problems
        # Where boxes agree this closely, there was no noise that could have tipped a decision.
        if not seen.pairs or (within_rounding and file_rounding.box_step <= 0.01) or precision == "int8":
            return rounding, False, problems
        noisy = [NamedImage(name, _from_another_decoder(frame)) for name, frame in self.probed]
        noisy_side = file_rounding.applied_to(record("", self.detect, noisy, self.contract.mask_pasting))
        noise = closeness(ours, noisy_side)
        longest_side = max(map(max, self.file.sizes.values()))
        limit = NOISE_LIMIT * noise.pixels + 1.5 * file_rounding.box_step + _HALF_PRECISION * longest_side
        if seen.pixels > limit or seen.score > NOISE_LIMIT * noise.score + file_rounding.score_step + 0.002:
            problems.append(
                f"Boxes are typically {seen.pixels:.2g} px apart and scores {seen.score:.2g}, and another JPEG decoder "
                f"would explain {noise.pixels:.2g} px and {noise.score:.2g}. Check the resize limits."
            )
        problems += self._other_normalisation()
        return (
            rounding.plus(noise_tolerance(ours, noisy_side, seen, file_rounding.cutoffs(self.model_cutoffs))),
            False,
            problems,
        )

    def inferred(self) -> Iterator[str]:
        file_rounding = self.file_rounding
        steps = [
            f"{what} rounded to {step:g}"
            for what, step in (("boxes", file_rounding.box_step), ("scores", file_rounding.score_step))
            if step
        ]
        cut = [f"no score below {file_rounding.cut:g}"] if file_rounding.cut > self.model_cutoffs.score_thresh else []
        limit = [f"at most {file_rounding.longest} detections an image"] if file_rounding.longest else []
        silent = sum(not len(found["scores"]) for found in self.file.found.values())
        empty = [f"no rows for {counted(silent, 'image')}, taken to be empty"] if silent else []
        if found := [*steps, *cut, *limit, *empty]:
            yield f"{self.file.title} has {', '.join(found)}. The comparison allows for that."

    def caveats(self, side: Recording, is_exact: bool, precision: str) -> Iterator[str]:
        title = self.file.title
        scores = np.concatenate([ours["scores"] for _, _, ours in self.file.beside(side)])
        if hidden := int(((scores >= CONFIDENT) & (scores < self.file_rounding.cut)).sum()):
            yield (
                f"{title} has no score below {self.file_rounding.cut:g}, so it says nothing of "
                f"{counted(hidden, 'detection')} here above {CONFIDENT}."
            )
        if precision == "int8":
            yield "INT8 would hide a slightly wrong setting. `verify CONFIG --expected` compares the model itself."
        elif not is_exact:
            yield f"The match with {title} is not exact, but as close as another JPEG decoder or a GPU would leave it."
        compared = {kind.name for kind in self.parts}
        for name, key in (("masks", "segmentation"), ("keypoints", "keypoints")):
            if name not in compared and (side.has(key) or self.file.has(key)):
                yield f"The {name} are not compared with {title}, because only it or the graph has them."

    def _other_normalisation(self) -> list[str]:
        white = np.float32(255 / self.contract.pixels.byte_divisor)  # the value of white in this model's floats

        def residuals(change: PixelChange) -> np.ndarray:
            rows = []
            for name, frame in self.probed:
                pixels = frame / (np.float32(255) if frame.dtype == np.uint8 else white)
                changed = (pixels + change.offset + change.gain * (pixels - 0.5)) * white
                rows.append(residuals_of(self.file.found[name], self.detect(changed.astype(np.float32))))
            return np.concatenate(rows)

        change, error_left = fit_pixels(residuals, self.contract.channels, rounds=2)
        if error_left > _CLEAR_GAIN or change.largest < _PAST_ANY_DECODER:
            return []
        return [
            f"Changing all pixels by up to {255 * change.largest:.0f} grey levels removes {1 - error_left:.0%} of the "
            "difference, so check model.options.image_mean and image_std."
        ]


def _precision(side: str, contract: Contract) -> str:
    return "fp32" if side in (TORCHVISION, MODEL) else contract.precision


def _with_precision(tolerance: Tolerance, precision: str) -> Tolerance:
    if precision == "fp32":
        return tolerance
    # Against a file, a mask's error is in IoU, not in probability.
    masks = replace(TOLERANCES[precision].parts["masks"], error={"fp16": 0.05, "int8": 0.2}[precision])
    return tolerance.plus(replace(TOLERANCES[precision], parts=TOLERANCES[precision].parts | {"masks": masks}))


def _from_another_decoder(frame: np.ndarray) -> np.ndarray:
    """Decoders differ in how they enlarge a JPEG's half-size colour planes, and by a level or two in their rounding."""
    noise = np.random.default_rng(0).integers(-_DECODER_LEVELS, _DECODER_LEVELS + 1, frame.shape)
    if frame.dtype != np.uint8:
        return (frame + noise * max(float(frame.max()), 1) / 255).astype(np.float32)
    if frame.shape[2] == 3 and min(frame.shape[:2]) > 1:
        planes = cv2.cvtColor(frame, cv2.COLOR_RGB2YCrCb)
        halved = cv2.resize(planes[..., 1:], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        planes[..., 1:] = cv2.resize(halved, frame.shape[1::-1], interpolation=cv2.INTER_NEAREST)
        frame = cv2.cvtColor(planes, cv2.COLOR_YCrCb2RGB)
    return (frame + noise).clip(0, 255).astype(np.uint8)


def _add_thumbnails(stats: MatchStats, images: ImageFiles, contract: Contract) -> None:
    named = images.named(each.name for each in stats.worst).read(contract.pixels)
    stats.worst = [
        replace(each, thumbnail=thumbnail_of(frame)) for each, (_, frame) in zip(stats.worst, named, strict=True)
    ]

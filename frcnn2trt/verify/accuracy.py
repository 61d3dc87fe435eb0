"""Accuracy in a verification: against ground truth, and against a baseline."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from frcnn2trt.artefact.folder import Source
from frcnn2trt.base.errors import InputError, first_few
from frcnn2trt.base.progress import Progress
from frcnn2trt.data.annotations import Annotations
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.judge import retraining
from frcnn2trt.judge.accuracy import Scorecard, ground_truth_from, losses_of
from frcnn2trt.judge.agreement import CONFIDENT
from frcnn2trt.judge.failures import Failure, FailureKind
from frcnn2trt.judge.sources import Detect, Recording, record
from frcnn2trt.runtime.loading import open_detector
from frcnn2trt.spec.contract import Contract, are_named
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.report import BASELINE, ONNX, AgainstBaseline, Report

NEAR_ZERO_MAP = 0.02
# Two honest trainings put an object's edges in different places, so without ground truth the IoU asked for is 0.5.
_RETRAINED_AP50_DROP = 0.05
_MODEL_LABELS_SIGMA = 0.07  # about the mean of COCO's
MODEL_LABELS_NOTE = (
    f"With no --annotations, the baseline's own detections from a score of {CONFIDENT} up stand in as labels. "
    "This mAP measures agreement with it, not accuracy."
)


@dataclass(frozen=True)
class Baseline:
    """What another model finds in the evidence's images."""

    recording: Recording
    contract: Contract
    weights_sha256: str | None

    def labelled_as(self, contract: Contract) -> Recording:
        """With the labels that `contract` has for its classes: by name, or in order where either has no names."""
        theirs = self.contract.names_by_label
        ours = contract.names_by_label
        if are_named(self.contract.classes) and are_named(contract.classes):
            by_name = {name.casefold(): label for label, name in ours.items()}
            labels = {label: by_name.get(name.casefold(), -1) for label, name in theirs.items()}
        else:
            labels = dict.fromkeys(theirs, -1) | dict(zip(theirs, ours, strict=False))
        if lacking := [theirs[label] for label, mine in labels.items() if mine < 0]:
            raise InputError(
                f"The baseline has classes that this model lacks: {first_few(lacking)}. Check model.classes."
            )
        table = np.array([labels.get(label, -1) for label in range(len(self.contract.classes))])
        return self.recording.changed(lambda found: found | {"labels": table[found["labels"]]})


def record_baseline(
    detect: Detect, contract: Contract, weights_sha256: str | None, images: ImageFiles | None, progress: Progress
) -> Baseline:
    if images is None:
        raise InputError("--baseline compares accuracy on your own images. Pass --images too.")
    with progress.stage("Baseline") as stage:
        recording = record(BASELINE, detect, images.read(contract.pixels), contract.mask_pasting, stage)
        stage.result = f"{len(recording.joined('scores')):,} detections"
    return Baseline(recording, contract, weights_sha256)


def folder_as_baseline(source: Source, images: ImageFiles | None, progress: Progress) -> Baseline:
    """A converted model, run as it is deployed."""
    weights = source.artefacts.manifest.weights_sha256 if source.artefacts else None
    with open_detector(source, "auto", "rgb", progress) as detector:
        return record_baseline(lambda frame: detector.detect([frame])[0], source.contract, weights, images, progress)


@dataclass(frozen=True)
class GroundTruth:
    """Ground truth, and how to score a recording against it."""

    annotations: Annotations
    contract: Contract
    sigmas: list[float] | None
    is_model_labelled: bool

    @staticmethod
    def of(evidence: Evidence, contract: Contract, baseline: Recording | None) -> "GroundTruth":
        """The evidence's annotations, or else the baseline's own confident detections."""
        sigmas = list(evidence.sigmas) if evidence.sigmas else None
        if baseline:  # only what both have can be compared
            lacking = {"mask_size": "segmentation", "keypoints": "keypoints"}
            contract = contract.model_copy(
                update={name: None for name, key in lacking.items() if not baseline.has(key)}
            )
        if evidence.dataset and evidence.has_ground_truth:
            return GroundTruth(evidence.dataset.annotations, contract, sigmas, False)
        assert baseline is not None
        sigmas = sigmas or [_MODEL_LABELS_SIGMA] * (contract.keypoints or 0)
        return GroundTruth(ground_truth_from(baseline, contract, CONFIDENT), contract, sigmas, True)

    def scorecard(self, recording: Recording) -> Scorecard:
        return Scorecard(self.annotations, self.contract, self.sigmas).add_all(recording)


def add_accuracy(
    report: Report, evidence: Evidence, sides: Mapping[str, Recording], contract: Contract, baseline: Baseline | None
) -> None:
    """Score every side, and judge the converted ones. `report.baseline` must be set if there is one."""
    standard = baseline.labelled_as(contract) if baseline else None
    scoring = GroundTruth.of(evidence, contract, standard)
    recordings = ({BASELINE: standard} if standard else {}) | dict(sides)
    cards = {name: scoring.scorecard(recording) for name, recording in recordings.items()}
    report.accuracy = {name: card.accuracy() for name, card in cards.items()}
    report.notes += [MODEL_LABELS_NOTE] if scoring.is_model_labelled else cards[report.reference].notes
    is_retrained = report.baseline is not None and not report.baseline.replaces_matching
    judged = [name for name in sides if name != report.reference or name == ONNX]
    for name in judged:
        if is_retrained:
            report.failures += _drops_beyond_noise(report, evidence, cards, name, scoring.is_model_labelled)
        else:
            report.failures += _drops(report, evidence, name)
        report.failures += _too_low(report, evidence, name)
    if standard and report.baseline:
        _judge_classes(
            report,
            evidence,
            {name: recordings[name] for name in (BASELINE, *judged)},
            {} if scoring.is_model_labelled else cards,
            contract,
        )
    if never := [name for name, precision in report.accuracy[judged[0]].per_class.items() if precision == 0]:
        report.caveats.append(
            f"These labelled classes are never found: {first_few(never)}. Check the order of model.classes, the "
            "categories' ids, and that frames are not stretched."
        )


def against_baseline(
    baseline: Baseline, evidence: Evidence, weights_sha256: str | None, score_thresh: float
) -> AgainstBaseline:
    """Still without its figures. The working score is the user's, or else 0.5 or the model's higher threshold."""
    min_score = max(CONFIDENT, score_thresh) if evidence.min_score is None else evidence.min_score
    return AgainstBaseline(min_score, {}, weights_sha256 is not None and weights_sha256 == baseline.weights_sha256)


def _judge_classes(
    report: Report,
    evidence: Evidence,
    recordings: dict[str, Recording],
    cards: dict[str, Scorecard],
    contract: Contract,
) -> None:
    assert report.baseline is not None
    score = report.baseline.min_score
    classes = report.baseline.classes
    for name, recording in recordings.items():
        classes[name] = retraining.at_working_score(recording, contract.names_by_label, score, cards.get(name))
        if name != BASELINE:
            report.failures += retraining.class_failures(
                name, classes[BASELINE], classes[name], score, evidence.max_map_drop
            )
            report.failures += retraining.part_failures(
                name, recordings[BASELINE], recording, score, boxes_too=not cards
            )
    if rare := retraining.too_rare(classes[BASELINE]):
        report.caveats.append(f"The baseline has too few detections to judge these classes: {first_few(rare)}.")
    for part, key in (("masks", "segmentation"), ("keypoints", "keypoints")):
        if len({recording.has(key) for recording in recordings.values()}) > 1:
            report.caveats.append(f"Only one of this model and the baseline gives {part}, so those are not compared.")


def _drops(report: Report, evidence: Evidence, name: str) -> Iterator[Failure]:
    """With the same weights on both sides, every loss is the conversion's, so the limit is taken as it is."""
    standard = report.accuracy[BASELINE if report.baseline else report.reference]
    owner = "the baseline's" if report.baseline else f"{report.reference_title}'s"
    ours = report.accuracy[name]
    for measure, value in ours.measures.items():
        if (drop := standard.measures.get(measure, value) - value) > evidence.max_map_drop:
            message = f"The {name} {measure} is {drop:.4f} below {owner}; --max-map-drop is {evidence.max_map_drop:g}."
            yield Failure(FailureKind.MAP_DROP, message, name)
    for label, value in ours.per_class.items() if evidence.max_class_drop is not None else ():
        if (drop := standard.per_class[label] - value) > (limit := evidence.max_class_drop or 0):
            message = f"The {name} AP of {label} is {drop:.4f} below {owner}; --max-class-drop is {limit:g}."
            yield Failure(FailureKind.CLASS_DROP, message, name)


def _drops_beyond_noise(
    report: Report, evidence: Evidence, cards: dict[str, Scorecard], name: str, is_model_labelled: bool
) -> Iterator[Failure]:
    """Other weights win on some images and lose on others, so only a loss that the images bear out fails."""
    limit = max(evidence.max_map_drop, _RETRAINED_AP50_DROP) if is_model_labelled else evidence.max_map_drop
    for task, measure in cards[name].tasks.items():
        loss = losses_of(cards[BASELINE], cards[name], task, slice(1) if is_model_labelled else slice(None)).overall
        title = f"{measure}50" if is_model_labelled else measure
        lost = f"The {name} {title} is {loss.value:.3f} ± {loss.margin:.3f} below the baseline's"
        if loss.value - loss.margin > limit:
            yield Failure(FailureKind.MAP_DROP, f"{lost}; the limit is {limit:g}. --max-map-drop raises it.", name)
        elif loss.value > limit:
            report.caveats.append(
                f"{lost}. These images are too few to tell whether that passes the limit of {limit:g}."
            )


def _too_low(report: Report, evidence: Evidence, name: str) -> Iterator[Failure]:
    floor = NEAR_ZERO_MAP if evidence.min_map is None else evidence.min_map
    if (value := report.accuracy[name].map) < floor:
        limit = "next to nothing" if evidence.min_map is None else f"below --min-map {floor:g}"
        yield Failure(
            FailureKind.MAP_LOW,
            f"The {name} mAP is {value:.3f}, {limit}. {_likely_cause(report, evidence, name)}",
            name,
        )


def _likely_cause(report: Report, evidence: Evidence, name: str) -> str:
    theirs = report.accuracy[report.reference]
    who = report.reference_title
    who = who[0].upper() + who[1:] if who.startswith("the") else who
    if theirs.map - report.accuracy[name].map > evidence.max_map_drop:
        return f"{who} gets {theirs.map:.3f} with this config, so the conversion loses some of it."
    if evidence.dataset and (problem := evidence.dataset.annotations.box_format_problem()):
        return f"{who} gets the same. {problem}"
    if theirs.map50_ignoring_class > 2 * theirs.map50 + NEAR_ZERO_MAP:
        return (
            f"Ignoring classes, mAP50 is {theirs.map50_ignoring_class:.2f}, so the objects are found under the wrong "
            "ids. Check the order of model.classes, and the categories of the annotations."
        )
    if report.stretched:
        return f"{who} gets the same on these stretched frames. Try input.size: any, or the frames' own size."
    return (
        f"{who} gets the same with this config, so check it against your training script. "
        "`frcnn2trt init --images --expected` solves for the settings."
    )

"""The second step: summing up how the sides differ. Nothing is judged here."""

import math

import numpy as np

from frcnn2trt.data.images import Picture
from frcnn2trt.runtime.feed import read_outputs, rescaled, size_of
from frcnn2trt.runtime.runner import Outputs
from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.kinds.kind import Detections
from frcnn2trt.verify.accuracy import Scorecard
from frcnn2trt.verify.agreement import Agreement
from frcnn2trt.verify.budgets import Budgets
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.reference import Trace
from frcnn2trt.verify.report import REFERENCE, Report
from frcnn2trt.verify.sides import ENGINE, BatchRun, Sides
from frcnn2trt.verify.stage_errors import Departure, StageProbe
from frcnn2trt.verify.tolerances import TOLERANCES


class Comparison:
    def __init__(self, sides: Sides, evidence: Evidence) -> None:
        self._sides, self.contract = sides, sides.static.contract
        settings = sides.static.wrapper.detections.settings
        self._agreements = {
            name: Agreement(each.title, self.contract, settings) for name, each in sides.runners.items()
        }
        labels = evidence.dataset and evidence.dataset.annotations
        names = [REFERENCE, *sides.runners] if labels else []
        self._scorecards = {name: Scorecard(labels, self.contract, evidence.sigmas) for name in names if labels}
        self._budgets = Budgets(sides.static)
        self._images = self.stretched = self._thin = 0
        self._worst_unmatched = -1
        self.worst_batch: list[Picture] = []
        self.malformed: dict[str, str] = {}  # by artefact
        self.departures: dict[str, Departure] = {}  # the first of each stage

    def add(self, batch: BatchRun) -> None:
        self._images += len(batch.samples)
        pairs = zip(batch.frames, batch.originals, strict=True)
        self.stretched += sum(size_of(frame) != size_of(original.frame) for frame, original in pairs)
        for trace in batch.traces:
            self._budgets.add(trace)
            self._thin += self._sides.reference.is_primed and self._would_scale_otherwise(trace)
        self._score(REFERENCE, batch, [sample.expected for sample in batch.samples])
        for name, outputs in batch.outputs.items():
            self._sides.clipping.add(outputs)
            if problem := _malformed(outputs, batch.rows, self.contract):
                self.malformed.setdefault(name, f"The {name} outputs for {batch.originals[0].name} {problem}.")
                outputs = _nothing(batch.rows, self.contract)
            found = read_outputs(outputs, [size_of(frame) for frame in batch.frames], self.contract)
            self._score(name, batch, found)
            unmatched = sum(map(self._agreements[name].add, batch.samples, found))
            if name == self._sides.inspected and not problem:
                unmatched += self._inspect(batch, outputs)
            if name != ENGINE and unmatched > self._worst_unmatched:
                self._worst_unmatched, self.worst_batch = unmatched, batch.originals

    def report(self, notes: list[str]) -> Report:
        """The figures, with no verdict yet."""
        tallies = {name: agreement.result() for name, agreement in self._agreements.items()}
        return Report(
            precision=self.contract.precision,
            tolerance=TOLERANCES[self.contract.precision],
            classes=self.contract.classes,
            artefacts=tallies,
            why_no_engine=self._sides.why_no_engine,
            budgets=self._budgets.all,
            notes=[*notes, *self._notes()],
            images=self._images,
            reference_detections=next(iter(tallies.values())).reference,
            fp16_peak=max(self._sides.reference.peaks.items(), key=lambda item: item[1], default=None),
            int8_clipping=self._sides.clipping.worst(),
            accuracy={name: scorecard.accuracy() for name, scorecard in self._scorecards.items()},
        )

    def _inspect(self, batch: BatchRun, outputs: Outputs) -> int:
        """Returns how many stages depart."""
        probe = StageProbe(self._sides.static, self._sides.reference, batch, outputs)
        departing = [each for each in (probe.preprocess(), probe.detections()) if each.departs]
        self.departures = {each.stage: each for each in departing} | self.departures
        return len(departing)

    def _score(self, side: str, batch: BatchRun, results: list[Detections]) -> None:
        for original, frame, found in zip(batch.originals, batch.frames, results, strict=True):
            if side in self._scorecards:
                size = size_of(original.frame)
                found = rescaled(found, size_of(frame), size, self.contract.kinds)
                self._scorecards[side].add(original.name, size, found)

    def _would_scale_otherwise(self, trace: Trace) -> bool:
        """Whether a fresh torchvision model, given this batch first, would infer other pooling scales."""
        pooling, height = self._sides.static.probe.pooling, max(size[0] for size in trace.images.image_sizes)
        return 2.0 ** round(math.log2(trace.features[pooling.levels[0]].shape[2] / height)) != pooling.scales[0]

    def _notes(self) -> list[str]:
        notes, size = [], self.contract.input.size
        if size and self.stretched:
            notes.append(
                f"{self.stretched} of {self._images} images are not {size[0]}×{size[1]}. They were stretched to that "
                "size, for torchvision too. `input.size: any` keeps each image's shape."
            )
        if self._thin:
            notes.append(
                "Some images are so wide that torchvision, given one of them first, would infer other pooling scales "
                "and keep them. The graph has the scales of an ordinary picture, so torchvision was given one first. "
                "A fixed input.size gives the scales of that size."
            )
        if self._sides.inspected is None:
            notes.append("This graph lacks the inner tensors of an export, so only its outputs were compared.")
        if any(getattr(runner, "plugin", None) for runner in self._sides.runners.values()):
            notes.append("The ONNX graph ran up to EfficientNMS_TRT. The plugin's behaviour was then emulated.")
        return notes + (self._scorecards[REFERENCE].notes if self._scorecards else [])


def _malformed(outputs: Outputs, batch: int, contract: Contract) -> str | None:
    """How one batch's outputs break the contract, if they do."""
    rows = [outputs[row.name] for kind in contract.kinds for row in kind.rows]
    if any(outputs[each.name].shape != (batch, *each.shape[1:]) for each in contract.outputs):
        return f"have the wrong shapes for a batch of {batch}"
    if not all(np.isfinite(each).all() for each in rows):
        return "hold NaN or infinity"
    if outputs["num_dets"].min() < 0 or outputs["num_dets"].max() > contract.detections:
        return "have num_dets out of range"
    unused = np.arange(contract.detections) >= outputs["num_dets"]
    if any(each[unused].any() for each in rows):
        return "are not zero past num_dets"
    return "are not in descending order of score" if (np.diff(outputs["det_scores"]) > 0).any() else None


def _nothing(batch: int, contract: Contract) -> Outputs:
    return {each.name: np.zeros((batch, *map(int, each.shape[1:])), each.dtype) for each in contract.outputs}

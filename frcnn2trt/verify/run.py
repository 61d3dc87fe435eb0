"""Running torchvision and the converted model on the same images, and judging the result."""

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN

from frcnn2trt.errors import InputError
from frcnn2trt.graph.assemble import StaticModel, assemble
from frcnn2trt.graph.onnx_file import graph_inputs, graph_outputs, read_contract
from frcnn2trt.progress import Progress
from frcnn2trt.runtime.detector import Runner
from frcnn2trt.runtime.feed import Detections, batches, fit_to_graph, make_feed, read_outputs, size_of
from frcnn2trt.runtime.images import Picture
from frcnn2trt.runtime.loading import Source
from frcnn2trt.runtime.onnx_runner import OnnxRunner
from frcnn2trt.verify.accuracy import Evaluator
from frcnn2trt.verify.budgets import Budgets
from frcnn2trt.verify.clipping import ClippingMeter
from frcnn2trt.verify.diagnose import diagnose
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.matching import TOLERANCES
from frcnn2trt.verify.reference import Reference
from frcnn2trt.verify.report import REFERENCE, Report
from frcnn2trt.verify.tally import Tally
from frcnn2trt.verify.verdict import disagreement, judge, malformed

# Batches alternate between this size, within the graph's range, and the smallest. Larger ones only cost memory.
_USUAL_BATCH = 2


def verify_source(
    model: FasterRCNN, static: StaticModel, source: Source, evidence: Evidence, progress: Progress
) -> Report:
    with progress.stage("Verify") as stage:
        notes = list(evidence.notes)
        comparison = _Comparison(model, _as_the_file_is(model, static, source, notes), source, evidence, notes)
        contract, report = comparison.static.contract, comparison.report
        limits = contract.input.batch
        for pictures in batches(
            evidence.pictures(contract), [max(limits.min, min(limits.max, _USUAL_BATCH)), limits.min]
        ):
            stage.update(pictures[0].name, report.images, evidence.count)
            comparison.add(pictures)
        comparison.finish()
        verdict = "passed" if report.passed else "FAILED"
        stage.result = f"{verdict}: {report.images:,} images, {report.reference_detections:,} torchvision detections"
    return report


class _Comparison:
    def __init__(
        self, model: FasterRCNN, static: StaticModel, source: Source, evidence: Evidence, notes: list[str]
    ) -> None:
        self.static, self.source, self.evidence = static, source, evidence
        contract = static.contract
        self.evaluator = evidence.annotations and Evaluator(evidence.annotations, contract.classes)
        self.reference, self.budgets = Reference(model, contract), Budgets(static)
        self.clipping = ClippingMeter(source.model)
        onnx_runner, engine = OnnxRunner(self.clipping.model, also=self.clipping.probes), source.open_engine()
        self.runners: list[Runner] = [onnx_runner] if isinstance(engine, str) else [onnx_runner, engine]
        if onnx_runner.plugin:
            notes.append(
                "The ONNX graph ran up to EfficientNMS_TRT. The plugin's documented behaviour was then emulated."
            )
        if self.evaluator and self.evaluator.note:
            notes.append(self.evaluator.note)
        self.report = Report(
            precision=contract.precision,
            tolerance=TOLERANCES[contract.precision],
            classes=contract.classes,
            artefacts={runner.kind: Tally(runner.title) for runner in self.runners},
            why_no_engine=engine if isinstance(engine, str) else None,
            budgets=[self.budgets.rounds, self.budgets.pairs],
            notes=notes,
        )
        self.stretched = 0
        self.malformed: dict[str, str] = {}
        self.worst_batch: tuple[int, list[Tensor]] = (-1, [])

    def add(self, pictures: list[Picture]) -> None:
        contract, report = self.static.contract, self.report
        frames = [fit_to_graph(picture.pixels, contract) for picture in pictures]
        expected = self._run_reference(frames)
        report.images += len(frames)
        report.reference_detections += sum(len(each["scores"]) for each in expected)
        self.stretched += sum(
            size_of(frame) != size_of(each.pixels) for frame, each in zip(frames, pictures, strict=True)
        )
        self._evaluate(REFERENCE, pictures, frames, expected)
        feed = make_feed(frames, contract)
        for runner in self.runners:
            outputs = runner(feed)
            self.clipping.add(outputs)
            if problem := malformed(outputs, len(feed["images"])):
                self.malformed.setdefault(runner.kind, f"The {runner.kind} outputs for {pictures[0].name} {problem}.")
            found = [_NOTHING] * len(frames) if problem else read_outputs(outputs, frames, contract)
            self._evaluate(runner.kind, pictures, frames, found)
            unmatched = sum(
                report.artefacts[runner.kind].add(
                    Picture(each.name, frame), theirs, ours, report.tolerance, self._cut(theirs)
                )
                for each, frame, theirs, ours in zip(pictures, frames, expected, found, strict=True)
            )
            if runner.kind == "onnx" and unmatched > self.worst_batch[0]:
                self.worst_batch = (unmatched, frames)

    def finish(self) -> None:
        report, size = self.report, self.static.contract.input.size
        self.runners.clear()  # their memory is needed for a diagnosis
        if size and self.stretched:
            report.notes.append(
                f"{self.stretched} of {report.images} images are not {size[0]}×{size[1]}. They were stretched to that "
                "size, for torchvision too. `input.size: any` keeps each image's shape."
            )
        report.fp16_peak = max(self.reference.peaks.items(), key=lambda item: item[1], default=None)
        report.int8_clipping = self.clipping.worst()
        report.accuracy = self.evaluator.evaluate() if self.evaluator else {}
        report.failures = [*self.malformed.values(), *self.budgets.failures()]
        report.failures += judge(report, self.reference.peaks, self.evidence)
        if "onnx" in self.malformed or disagreement(report, "onnx"):
            report.diagnosis = diagnose(self.source.model, self.static, self.reference, self.worst_batch[1])

    def _run_reference(self, frames: list[Tensor]) -> list[Detections]:
        """At a fixed size each image runs alone, which proves that ours does not depend on its neighbours."""
        detections = []
        for group in batches(frames, [1 if self.static.contract.input.size else len(frames)]):
            trace = self.reference(group)
            self.budgets.add(trace)
            detections += trace.detections
        return detections

    def _cut(self, reference: Detections) -> float:
        settings = self.static.wrapper.detections.settings
        full = len(reference["scores"]) == settings.detections_per_img
        return float(reference["scores"][-1]) if full else settings.score_thresh

    def _evaluate(self, side: str, pictures: list[Picture], frames: list[Tensor], found: list[Detections]) -> None:
        for picture, frame, detections in zip(pictures, frames, found, strict=True):
            if self.evaluator:
                self.evaluator.add(side, picture.name, size_of(picture.pixels), size_of(frame), detections)


_NOTHING = Detections(boxes=torch.zeros(0, 4), labels=torch.zeros(0, dtype=torch.int64), scores=torch.zeros(0))


def _as_the_file_is(model: FasterRCNN, static: StaticModel, source: Source, notes: list[str]) -> StaticModel:
    """A graph is fed and judged in the form that it was exported in. The model stays the config's."""
    ours, theirs = static.contract, read_contract(source.model)
    if theirs and (theirs.input, theirs.precision, theirs.graph) != (ours.input, ours.precision, ours.graph):
        notes.append(f"The file's input, precision ({theirs.precision}) and graph settings are used, not the config's.")
        static = assemble(model, theirs, ours.classes)
    wanted = [*static.contract.inputs, *static.contract.outputs]
    found = [*graph_inputs(source.model), *graph_outputs(source.model)]
    if {tensor.name for tensor in wanted} != {tensor.name for tensor in found}:
        raise InputError(
            f"The graph has the tensors {', '.join(map(str, found))}, but verify needs {', '.join(map(str, wanted))}. "
            "For other graphs, use `frcnn2trt inspect`."
        )
    return static

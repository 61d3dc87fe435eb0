"""The first step: running torchvision and every artefact on the same images."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from frcnn2trt.artefact.source import Source
from frcnn2trt.base.batching import batches
from frcnn2trt.data.images import Picture
from frcnn2trt.exporter.assemble import StaticModel
from frcnn2trt.model.support import UserModel
from frcnn2trt.runtime.feed import fit_to_graph, make_feed
from frcnn2trt.runtime.loading import NoEngineError, open_engine
from frcnn2trt.runtime.onnx_runner import OnnxRunner
from frcnn2trt.runtime.runner import Outputs, Runner
from frcnn2trt.spec import stages
from frcnn2trt.verify.clipping import ClippingMeter
from frcnn2trt.verify.half_rounding import with_half_rounding
from frcnn2trt.verify.reference import Reference, Trace
from frcnn2trt.verify.tally import Sample

ONNX, ROUNDED, ENGINE = "onnx", "onnx_rounded", "engine"
# Batches alternate between this size, within the graph's range, and the smallest. Larger ones only cost memory.
_USUAL_BATCH = 2


class BatchRun(NamedTuple):
    originals: list[Picture]
    samples: list[Sample]
    traces: list[Trace]  # one for each image, or one for them all
    outputs: dict[str, Outputs]  # by artefact
    rows: int  # fed to the graph, fillers included

    @property
    def frames(self) -> list[np.ndarray]:
        return [sample.picture.frame for sample in self.samples]


@dataclass
class Sides:
    static: StaticModel
    reference: Reference
    clipping: ClippingMeter
    runners: dict[str, Runner]
    inspected: str | None  # the artefact that also returns its stages' results
    why_no_engine: str | None

    def run(self, pictures: Iterable[Picture]) -> Iterator[BatchRun]:
        limits = self.static.contract.input.batch
        for group in batches(pictures, [max(limits.min, min(limits.max, _USUAL_BATCH)), limits.min]):
            yield self.run_batch(group)

    def run_batch(self, pictures: list[Picture]) -> BatchRun:
        contract = self.static.contract
        frames = [fit_to_graph(picture.frame, contract) for picture in pictures]
        # At a fixed size torchvision runs each image alone, which proves that ours does not depend on its neighbours.
        groups = list(batches(frames, [1 if contract.input.size else len(frames)]))
        traces = [self.reference(group) for group in groups]
        expected = [found for trace in traces for found in trace.detections]
        runners_up = [each for pair in zip(traces, groups, strict=True) for each in self.reference.runners_up(*pair)]
        seen = [Picture(picture.name, frame) for picture, frame in zip(pictures, frames, strict=True)]
        feed = make_feed(frames, contract)
        outputs = {name: runner(feed) for name, runner in self.runners.items()}
        return BatchRun(pictures, list(map(Sample, seen, expected, runners_up)), traces, outputs, len(feed["images"]))

    def close(self) -> None:
        for runner in self.runners.values():
            runner.close()
        self.runners = {}


def open_sides(user: UserModel, static: StaticModel, source: Source) -> Sides:
    tensors = {name for node in source.model.graph.node for name in node.output}
    inner = [name for name in static.wrapper.handover_names if name != stages.POOLED]  # the largest by far
    inner = inner if tensors >= set(inner) else []
    clipping, is_fp16 = ClippingMeter(source.model), static.contract.precision == "fp16"
    runners: dict[str, Runner] = {}
    runners[ONNX] = OnnxRunner(clipping.model, [*clipping.probes, *([] if is_fp16 else inner)], frugal=is_fp16)
    if is_fp16:
        runners[ROUNDED] = OnnxRunner(with_half_rounding(source.model), inner, frugal=True)
        runners[ROUNDED].title = "the same, rounded to half precision after each layer, as a GPU does"
    try:
        runners[ENGINE], why_no_engine = open_engine(source), None
    except NoEngineError as error:
        why_no_engine = error.reason
    inspected = (ROUNDED if is_fp16 else ONNX) if inner else None
    return Sides(static, Reference(user, static.contract), clipping, runners, inspected, why_no_engine)

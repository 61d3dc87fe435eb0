"""How much of the graph's fixed budgets the images need, worked out from torchvision's own intermediate results."""

import torch
from torch import Tensor
from torch.nn import functional

from frcnn2trt.exporter.assemble import StaticModel
from frcnn2trt.spec.config import MAX_COUNT, MAX_ROUNDS
from frcnn2trt.static.detections import MatrixScorer
from frcnn2trt.static.suppression import rounds_needed
from frcnn2trt.verify.reference import Trace
from frcnn2trt.verify.report import Budget


class Budgets:
    def __init__(self, static: StaticModel) -> None:
        self._wrapper, stage = static.wrapper, static.wrapper.detections
        self.rounds = Budget("graph.nms_rounds", static.form.graph.nms_rounds, MAX_ROUNDS)
        if isinstance(stage, MatrixScorer):
            self.pairs = Budget("graph.candidates", stage.budget, MAX_COUNT)
        else:
            self.pairs = Budget("EfficientNMS_TRT's box-class pairs", stage.budget, 0)
        self.all = [self.rounds, self.pairs]

    def add(self, trace: Trace) -> None:
        counts = [len(proposals) for proposals in trace.proposals]
        logits, deltas = trace.logits.split(counts), trace.deltas.split(counts)
        for image, (height, width) in enumerate(trace.images.image_sizes):
            bounds = torch.tensor([[[width, height, width, height]]], dtype=torch.float32)
            self._add_proposals(trace, image, bounds)
            self._add_detections(trace, image, logits[image], deltas[image], bounds)

    def _add_proposals(self, trace: Trace, image: int, bounds: Tensor) -> None:
        stage = self._wrapper.proposals
        objectness, deltas = (
            [level[image : image + 1] for level in levels] for levels in (trace.objectness, trace.anchor_deltas)
        )
        _, boxes, valid = stage.candidates(objectness, deltas, trace.images.tensors, bounds)
        self.rounds.used = max(self.rounds.used, rounds_needed(stage.overlaps(boxes), valid))

    def _add_detections(self, trace: Trace, image: int, logits: Tensor, deltas: Tensor, bounds: Tensor) -> None:
        stage, reported = self._wrapper.detections, trace.detections[image]["scores"]
        scores = logits.softmax(dim=1)[:, 1:]
        # Once the list of detections is full, pairs below its last score cannot matter.
        full = len(reported) == stage.settings.detections_per_img
        needed = scores >= float(reported[-1]) if full else scores > stage.settings.score_thresh
        self.pairs.used = max(self.pairs.used, int(needed.sum()))
        if isinstance(stage, MatrixScorer):
            filler = (0, 0, 0, stage.proposals - len(logits))
            rows = [functional.pad(each, filler) for each in (logits, deltas, trace.proposals[image][None])]
            live = torch.arange(stage.proposals)[None] < len(logits)
            found = stage.candidates(rows[0], rows[1], rows[2], live, bounds)
            self.rounds.used = max(self.rounds.used, rounds_needed(stage.overlaps(found), found.valid))

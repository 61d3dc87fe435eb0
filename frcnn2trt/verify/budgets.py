"""How much of the graph's fixed budgets the images need, worked out from torchvision's own intermediate results."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from frcnn2trt.exporter.assemble import StaticModel
from frcnn2trt.spec.config import MAX_COUNT, MAX_ROUNDS
from frcnn2trt.static.detections import MatrixScorer
from frcnn2trt.static.rpn_head import join
from frcnn2trt.static.suppression import Group, Suppression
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
        suppressions = [each for each in static.wrapper.modules() if isinstance(each, Suppression)]
        self._undecided = {
            each: Budget("graph.undecided", each.undecided, MAX_COUNT) for each in suppressions if each.undecided
        }

    @property
    def most_undecided(self) -> int:
        return max((each.used for each in self._undecided.values()), default=0)

    @property
    def all(self) -> list[Budget]:
        """One setting gives both suppressions their room for undecided boxes, so only the fuller one is shown."""
        undecided = list(self._undecided.values())
        if any(each.exceeded for each in undecided):  # the value to set has to do for both
            undecided = [replace(each, used=self.most_undecided) for each in undecided if each.exceeded]
        return [self.rounds, self.pairs, *sorted(undecided, key=lambda each: each.used / each.available)[-1:]]

    def add(self, trace: Trace) -> None:
        counts = [len(proposals) for proposals in trace.proposals]
        logits, deltas = trace.logits.split(counts), trace.deltas.split(counts)
        for image, (height, width) in enumerate(trace.images.image_sizes):
            bounds = torch.tensor([[[width, height, width, height]]], dtype=torch.float32)
            self._add_proposals(trace, image, bounds)
            self._add_detections(trace, image, logits[image], deltas[image], bounds)

    def _add_proposals(self, trace: Trace, image: int, bounds: Tensor) -> None:
        stage = self._wrapper.proposals
        maps = [level[image : image + 1] for level in join(trace.objectness, trace.anchor_deltas)]
        self._add_needs(stage.suppress, stage.candidates(maps, trace.images.tensors, bounds)[1])

    def _add_needs(self, suppression: Suppression, group: Group) -> None:
        needs = suppression.needs(group)
        self.rounds.used = max(self.rounds.used, needs.rounds)
        if budget := self._undecided.get(suppression):
            budget.used = max(budget.used, needs.undecided)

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
            self._add_needs(stage.suppress, found.group)

"""How much of the graph's fixed budgets the images need, worked out from torchvision's own intermediate results."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from frcnn2trt.config import MAX_COUNT, MAX_ROUNDS
from frcnn2trt.graph.assemble import StaticModel
from frcnn2trt.graph.plugin import PLUGIN_PAIRS
from frcnn2trt.static.detections import Detections
from frcnn2trt.static.suppression import rounds_needed
from frcnn2trt.verify.reference import Trace


@dataclass
class Budget:
    name: str
    available: int
    used: int = 0

    @property
    def exceeded(self) -> bool:
        return self.used > self.available


class Budgets:
    def __init__(self, static: StaticModel) -> None:
        self._wrapper = static.wrapper
        stage = static.wrapper.detections
        self.rounds = Budget("graph.nms_rounds", static.contract.graph.nms_rounds)
        if isinstance(stage, Detections):
            self.pairs = Budget("graph.candidates", stage.budget)
        else:
            self.pairs = Budget("EfficientNMS_TRT's box-class pairs", PLUGIN_PAIRS)

    def add(self, trace: Trace) -> None:
        counts = [len(proposals) for proposals in trace.proposals]
        logits, deltas = (each.split(counts) for each in trace.predictions)
        for image, (height, width) in enumerate(trace.images.image_sizes):
            bounds = torch.tensor([[[width, height, width, height]]], dtype=torch.float32)
            self._add_proposals(trace, image, bounds)
            self._add_detections(trace, image, logits[image], deltas[image], bounds)

    def failures(self) -> list[str]:
        failures = []
        if self.rounds.exceeded:
            failures.append(_advice(self.rounds, self.rounds.used | 1, MAX_ROUNDS))
        if self.pairs.exceeded:
            limit = MAX_COUNT if self.pairs.name == "graph.candidates" else 0
            failures.append(_advice(self.pairs, self.pairs.used, limit))
        return failures

    def _add_proposals(self, trace: Trace, image: int, bounds: Tensor) -> None:
        stage = self._wrapper.proposals
        objectness, deltas = ([level[image : image + 1] for level in levels] for levels in trace.rpn_head)
        _, boxes, valid = stage.candidates(objectness, deltas, trace.images.tensors, bounds)
        self.rounds.used = max(self.rounds.used, rounds_needed(stage.overlaps(boxes), valid))

    def _add_detections(self, trace: Trace, image: int, logits: Tensor, deltas: Tensor, bounds: Tensor) -> None:
        stage, reported = self._wrapper.detections, trace.detections[image]["scores"]
        scores = logits.softmax(dim=1)[:, 1:]
        # Once the list of detections is full, pairs below its last score cannot matter.
        full = len(reported) == stage.settings.detections_per_img
        needed = scores >= reported[-1] if full else scores > stage.settings.score_thresh
        self.pairs.used = max(self.pairs.used, int(needed.sum()))
        if isinstance(stage, Detections):
            filler = (0, 0, 0, stage.proposals - len(logits))
            rows = [functional.pad(each, filler) for each in (logits, deltas, trace.proposals[image][None])]
            live = torch.arange(stage.proposals)[None] < len(logits)
            found = stage.candidates(rows[0], rows[1], rows[2], live, bounds)
            self.rounds.used = max(self.rounds.used, rounds_needed(stage.overlaps(found), found.valid))


def _advice(budget: Budget, value: int, limit: int) -> str:
    fix = f"Set {budget.name}: {value} or more" if value <= limit else "Raise the model's box_score_thresh"
    return f"A budget is exceeded: {budget.name} is {budget.available}, and these images need {budget.used}. {fix}."

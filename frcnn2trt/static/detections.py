"""From the box head to detections. B images, R proposals, N classes with background, K candidates, D detections."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from frcnn2trt.artefact.plugin import PLUGIN_INPUTS, PLUGIN_PAIRS

from . import boxes as box_math
from .layers import Predictions
from .proposals import Proposed
from .ranking import DEAD, is_live, quotient, take_boxes, top_k
from .settings import DetectionSettings
from .suppression import overlap_matrix, suppress

_MIN_SIZE = 1e-2  # fixed in torchvision's RoIHeads


class Candidates(NamedTuple):
    """The best box-class pairs, by descending score. Boxes are in the resized image's pixels."""

    boxes: Tensor  # [B,K,4]
    scores: Tensor  # [B,K]
    labels: Tensor  # [B,K]
    valid: Tensor  # [B,K]
    passing: Tensor  # [B,1]: pairs above the threshold, whether or not they fit in K


class Scoring(NamedTuple):
    settings: DetectionSettings
    proposals: int
    classes: int
    to_input: Tensor  # scales x1, y1, x2, y2 from the resized image's pixels to the input's


class Scorer(nn.Module):
    to_input: Tensor
    budget: int  # the box-class pairs that it looks at

    def __init__(self, scoring: Scoring) -> None:
        super().__init__()
        self.settings, self.proposals, self.classes = scoring.settings, scoring.proposals, scoring.classes
        self.decode = box_math.Decoder(scoring.settings.coding)
        self.register_buffer("to_input", scoring.to_input)

    def scores(self, logits: Tensor, live: Tensor) -> Tensor:
        """[B*R,N] -> [B,R,N], with dead proposals below every threshold."""
        scores = logits.float().reshape(-1, self.proposals, self.classes).softmax(dim=2)
        return torch.where(live[..., None], scores, DEAD)


class MatrixScorer(Scorer):
    def __init__(self, scoring: Scoring, candidates: int | None, rounds: int, matrix_dtype: torch.dtype) -> None:
        super().__init__(scoring)
        settings, proposals, classes = self.settings, self.proposals, self.classes
        self.rounds, self.matrix_dtype = rounds, matrix_dtype
        # Scores sum to one, so only so many classes of a proposal can pass the threshold.
        per_proposal = math.ceil(1 / settings.score_thresh) if settings.score_thresh > 1e-9 else classes
        possible = proposals * min(classes - 1, per_proposal)
        self.budget = min(candidates or max(2048, 10 * settings.detections_per_img), possible)

    def forward(self, predictions: Predictions, proposals: Proposed, bounds: Tensor) -> dict[str, Tensor]:
        found = self.candidates(predictions.logits, predictions.deltas, proposals.boxes, proposals.live, bounds)
        keep, also_settled = suppress(self.overlaps(found), found.valid, self.rounds, self.matrix_dtype)
        wanted = self.settings.detections_per_img
        scores, chosen = top_k(torch.where(keep, found.scores, DEAD), min(wanted, self.budget))
        used = is_live(scores)
        count = used.float().sum(dim=1, keepdim=True)
        boxes = torch.where(used[..., None], take_boxes(found.boxes, chosen) * self.to_input, 0.0)
        scores = torch.where(used, scores, 0.0)
        labels = torch.where(used, found.labels.gather(1, chosen).float(), 0.0)
        if (spare := wanted - self.budget) > 0:
            boxes = functional.pad(boxes, (0, 0, 0, spare))
            scores, labels = functional.pad(scores, (0, spare)), functional.pad(labels, (0, spare))
        exact = proposals.settled & also_settled & ((found.passing < self.budget + 0.5) | (count > wanted - 0.5))
        return {
            "num_dets": count.int(),
            "det_boxes": boxes,
            "det_scores": scores,
            "det_classes": labels.int(),
            "det_exact": exact.int(),
        }

    def candidates(self, logits: Tensor, deltas: Tensor, proposals: Tensor, live: Tensor, bounds: Tensor) -> Candidates:
        """Only the K chosen pairs are decoded."""
        foreground = self.classes - 1
        pairs = self.scores(logits, live)[..., 1:].reshape(-1, self.proposals * foreground)
        scores, pair = top_k(pairs, self.budget)
        proposal = quotient(pair, foreground)
        labels = pair - proposal * foreground + 1
        chosen_deltas = take_boxes(deltas.reshape(-1, self.proposals * self.classes, 4), pair + proposal + 1)
        boxes = box_math.clip(self.decode(chosen_deltas, take_boxes(proposals, proposal)), bounds)
        valid = (scores > self.settings.score_thresh) & box_math.large_enough(boxes, _MIN_SIZE)
        passing = (pairs > self.settings.score_thresh).float().sum(dim=1, keepdim=True)
        return Candidates(boxes, scores, labels, valid, passing)

    def overlaps(self, found: Candidates) -> Tensor:
        return overlap_matrix(found.boxes, self.settings.nms_thresh, found.labels.int())


class PluginScorer(Scorer):
    """What EfficientNMS_TRT takes: boxes [B,R,N,4] in the input's pixels, and scores [B,R,N]."""

    budget = PLUGIN_PAIRS

    def forward(self, predictions: Predictions, proposals: Proposed, bounds: Tensor) -> dict[str, Tensor]:
        deltas = predictions.deltas.reshape(-1, self.proposals, self.classes, 4)
        boxes = box_math.clip(self.decode(deltas, proposals.boxes[:, :, None]), bounds[:, :, None])
        scores = torch.where(
            box_math.large_enough(boxes, _MIN_SIZE), self.scores(predictions.logits, proposals.live), DEAD
        )
        # Scaling first is harmless: it does not change how much two boxes overlap.
        return {PLUGIN_INPUTS.boxes: boxes * self.to_input, PLUGIN_INPUTS.scores: scores}

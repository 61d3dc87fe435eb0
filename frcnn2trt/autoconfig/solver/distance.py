"""How far a model with some settings is from giving a results file.

Each of the file's detections is held against the nearest of all the boxes that the model weighs before its last NMS. So
the distance does not depend on the thresholds and counts, and those can be solved for afterwards.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from frcnn2trt.autoconfig.solver.settings import Inputs, Settings
from frcnn2trt.base.progress import Stage
from frcnn2trt.judge.expected import Rounding
from frcnn2trt.model import eager
from frcnn2trt.model.torchvision.adjust import set_batch_norm_eps
from frcnn2trt.spec.kinds.boxes import sides
from frcnn2trt.spec.kinds.kind import Detections, select
from frcnn2trt.static.description import Description
from frcnn2trt.static.wrapper import as_levels

_TARGETS = 16  # in each image
_PROPOSALS = 1000  # no fewer than the user's are likely to be, so that theirs are among ours
_NEARBY_IOU = 0.3  # of a proposal with a detection that it may have become
_NEARBY_PROPOSALS = 24  # for each target
_FAR = 0.3  # the error of a target with no proposal near it
_FP32_ERROR = 1e-5
_CERTAINTY = 3  # standard errors
_SMALLEST_GAIN = 0.15


class Example(NamedTuple):
    name: str
    image: Tensor  # [C,H,W]
    expected: Detections

    @property
    def size(self) -> tuple[int, int]:
        return self.image.shape[1], self.image.shape[2]


@dataclass(frozen=True)
class BackbonePass:
    batch: eager.Batch
    features: eager.Features
    rpn: eager.RpnMaps


class Distances:
    """It remembers every result, and the backbone's for the last inputs, so other anchors or pooling cost little."""

    def __init__(self, model: Description, examples: Sequence[Example], file_rounding: Rounding, stage: Stage) -> None:
        self.model = model.without_heads().copy()
        self.examples = examples
        self._backbone_passes = 0
        self._stage = stage
        self._own_eps = {layer: layer.eps for layer in self.model.layers.modules() if hasattr(layer, "eps")}
        self._targets = [_targets_of(each.expected) for each in examples]
        self.target_counts = [len(each["scores"]) for each in self._targets]
        self._floors = [_rounding_error(each, file_rounding) for each in self._targets]
        self._residuals: dict[tuple[Settings, int], np.ndarray] = {}
        self._last_inputs: Inputs | None = None
        self._last_passes: dict[int, BackbonePass] = {}

    def __call__(self, settings: Settings, images: Sequence[int]) -> float:
        """The typical error as a multiple of what the file's rounding leaves, so about 1 for the right settings.

        It is a geometric mean, which rewards the detections that come out exact and forgives a few that are far off.
        """
        return float(np.exp(self._log_errors(settings, images).mean()))

    def is_clearly_nearer(self, settings: Settings, other: Settings) -> bool:
        """On all images: by half, or by less but so evenly over the targets that it is no chance."""
        images = range(len(self.examples))
        gains = self._log_errors(other, images) - self._log_errors(settings, images)
        is_no_chance = gains.mean() > _CERTAINTY * gains.std() / math.sqrt(len(gains))
        return bool(gains.mean() > math.log(2) or (gains.mean() > _SMALLEST_GAIN and is_no_chance))

    def _log_errors(self, settings: Settings, images: Sequence[int]) -> np.ndarray:
        errors = np.nan_to_num(np.abs(self.residuals(settings, images)).mean(axis=1), nan=_FAR)
        floors = np.concatenate([self._floors[index] for index in images])
        return np.log(np.maximum(errors / floors, 1))

    def residuals(self, settings: Settings, images: Sequence[int]) -> np.ndarray:
        """For each target [N,5]: the errors of its four sides, relative to its size, and of its score. NaN if lost."""
        for index in images:
            if (settings, index) not in self._residuals:
                self._residuals[settings, index] = self._nearest(settings, index)
        return np.concatenate([self._residuals[settings, index] for index in images])

    def pixels_apart(self, settings: Settings) -> float:
        """The median over all targets of the largest error of a side. A lost target counts as its whole size."""
        errors = np.abs(self.residuals(settings, range(len(self.examples)))[:, :4]).max(axis=1)
        longer_sides = np.concatenate([sides(each["boxes"]).max(axis=1) for each in self._targets])
        return float(np.median(np.nan_to_num(errors, nan=1) * longer_sides))

    @torch.no_grad()
    def backbone_pass(self, settings: Settings, index: int) -> BackbonePass:
        if settings.inputs != self._last_inputs:
            self._last_inputs = settings.inputs
            self._last_passes = {}
            for layer, eps in self._own_eps.items():
                layer.eps = eps
            if settings.inputs.batch_norm_eps is not None:
                set_batch_norm_eps(self.model.layers, settings.inputs.batch_norm_eps)
        if index not in self._last_passes:
            batch = eager.preprocess(settings.applied_to(self.model).preprocessing, [self.examples[index].image])
            self._backbone_passes += 1
            self._stage.update("trying {}×{}".format(*batch.image_sizes[0]), self._backbone_passes)
            features = as_levels(self.model.backbone(batch.tensors))
            self._last_passes[index] = BackbonePass(batch, features, eager.rpn_maps(self.model, features))
        return self._last_passes[index]

    @torch.no_grad()
    def _nearest(self, settings: Settings, index: int) -> np.ndarray:
        model = settings.applied_to(self.model)
        run = self.backbone_pass(settings, index)
        targets = self._targets[index]
        (resized,) = run.batch.image_sizes
        scale = (torch.tensor(resized) / torch.tensor(self.examples[index].size)).flip(0).repeat(2)
        wanted = torch.from_numpy(targets["boxes"]).float() * scale
        count = max(_PROPOSALS, model.proposals.pre_nms_top_n)
        generous = replace(model.proposals, pre_nms_top_n=count, post_nms_top_n=2 * count, score_thresh=0.0)
        (proposals,) = eager.propose(generous, run.rpn, run.batch)
        # Proposals come best first, so this keeps each target's best few.
        is_near = box_iou(wanted, proposals) >= _NEARBY_IOU
        proposals = proposals[(is_near & (is_near.cumsum(dim=1) <= _NEARBY_PROPOSALS)).any(dim=0)]
        if not len(proposals):
            return np.full((len(wanted), 5), np.nan)
        predictions = eager.predict(model, eager.pool(model.boxes.pooler, run.features, [proposals], run.batch))
        boxes, scores = eager.refine(model.detections, predictions.logits, predictions.deltas, proposals, resized)
        columns = torch.from_numpy(targets["labels"]) - model.detections.first_label
        longer_sides = (wanted[:, 2:] - wanted[:, :2]).amax(dim=1, keepdim=True).clamp(min=1)
        box_errors = (boxes[:, columns] - wanted) / longer_sides  # [proposals,targets,4]
        score_errors = scores[:, columns] - torch.from_numpy(targets["scores"]).float()
        errors = torch.cat([box_errors, score_errors[..., None]], dim=2).nan_to_num(_FAR)
        nearest = errors[errors.abs().mean(dim=2).argmin(dim=0), torch.arange(len(wanted))].double().numpy()
        return np.where(np.abs(nearest).mean(axis=1, keepdims=True) < _FAR, nearest, np.nan)


def _targets_of(expected: Detections) -> Detections:
    """The surest detections. The file lists them first."""
    return select(expected, slice(_TARGETS))


def _rounding_error(targets: Detections, file_rounding: Rounding) -> np.ndarray:
    """Each target's mean error with the right settings. Rounding moves a value by a quarter of a step on average."""
    longer_sides = sides(targets["boxes"]).max(axis=1, initial=1)
    return (4 * file_rounding.box_step / longer_sides + file_rounding.score_step) / 5 / 4 + _FP32_ERROR

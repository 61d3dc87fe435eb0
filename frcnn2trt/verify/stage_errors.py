"""How far each stage of a graph departs from torchvision's, on one batch.

From the proposals on, torchvision's stage is given the graph's own inputs to it, so earlier errors do not carry over.
Preprocessing and the last stage are FP32 in every graph, so there even an INT8 graph has to be exact.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList

from frcnn2trt.exporter.assemble import StaticModel
from frcnn2trt.runtime.feed import read_outputs, size_of
from frcnn2trt.runtime.runner import Outputs
from frcnn2trt.spec import stages
from frcnn2trt.spec.kinds.boxes import overlaps
from frcnn2trt.spec.kinds.kind import Detections
from frcnn2trt.verify.matching import pair_up
from frcnn2trt.verify.reference import Reference, final_stage, in_frame
from frcnn2trt.verify.sides import BatchRun
from frcnn2trt.verify.tolerances import TOLERANCES

_RELATIVE, _SHARE = "its relative error is", "the share that differs is"
_PIXEL_LIMIT = 1e-3  # one rounding to FP16; a host's resize stays far below it
_TIED = 1e-6


class _Limits(NamedTuple):
    tensor: float  # relative errors, by Euclidean norm
    overlap: float  # at which two proposals are the same
    share: float  # of the proposals, that may differ


_LIMITS = {
    "fp32": _Limits(1e-4, 0.999, 0.02),
    "fp16": _Limits(1e-2, 0.9, 0.1),
    "int8": _Limits(0.2, 0.6, 0.3),
}


class Departure(NamedTuple):
    stage: str
    measure: str
    error: float
    limit: float

    @property
    def departs(self) -> bool:
        return not self.error <= self.limit

    def __str__(self) -> str:
        return f"{self.stage}: {self.measure} {self.error:.2g}, against a limit of {self.limit:.2g}."


class StageProbe:
    """`outputs` holds the graph's inner tensors too."""

    def __init__(self, static: StaticModel, reference: Reference, batch: BatchRun, outputs: Outputs) -> None:
        self._static, self._model, self._batch, self._outputs = static, reference.model, batch, outputs
        self._count, self._limits = len(batch.samples), _LIMITS[static.contract.precision]
        self._sizes = [size for trace in batch.traces for size in trace.images.image_sizes]
        self._images = ImageList(torch.cat([trace.images.tensors for trace in batch.traces]), self._sizes)
        self._features = {name: self._tensor(tensor) for name, tensor in static.wrapper.level_tensors.items()}
        self._live = self._tensor(stages.LIVE) > 0
        self._proposals = [each[live] for each, live in zip(self._tensor(stages.PROPOSALS), self._live, strict=True)]

    def preprocess(self) -> Departure:
        error = _error([self._tensor(stages.BATCH)], [self._images.tensors])
        return Departure("preprocess", _RELATIVE, error, _PIXEL_LIMIT)

    def features(self) -> Departure:
        theirs = [torch.cat([trace.features[name] for trace in self._batch.traces]) for name in self._features]
        return Departure("features", _RELATIVE, _error(list(self._features.values()), theirs), self._limits.tensor)

    def proposals(self) -> Departure:
        theirs, _ = self._model.rpn(self._images, self._features)
        apart = max(_share_apart(*pair, self._limits.overlap) for pair in zip(self._proposals, theirs, strict=True))
        return Departure("proposals", _SHARE, apart, self._limits.share)

    def pooling(self) -> Departure:
        theirs = self._model.roi_heads.box_roi_pool(self._features, self._proposals, self._sizes)
        error = _error([self._rows(stages.POOLED).permute(0, 3, 1, 2)], [theirs])
        return Departure("pooling", _RELATIVE, error, self._limits.tensor)

    def head(self) -> Departure:
        heads = self._model.roi_heads
        theirs = heads.box_predictor(heads.box_head(self._rows(stages.POOLED).permute(0, 3, 1, 2)))
        error = _error([self._rows(stages.LOGITS), self._rows(stages.DELTAS)], theirs)
        return Departure("head", _RELATIVE, error, self._limits.tensor)

    def detections(self) -> Departure:
        contract, frames = self._static.contract, self._batch.frames
        logits, deltas = self._rows(stages.LOGITS), self._rows(stages.DELTAS)
        wanted = final_stage(self._model.roi_heads, logits, deltas, self._proposals, self._sizes)
        found = read_outputs(self._outputs, [size_of(frame) for frame in frames], contract)
        apart = total = 0
        for theirs, ours, size, frame in zip(wanted, found, self._sizes, frames, strict=True):
            apart += _apart(in_frame(theirs, size, frame, contract), ours)
            total += max(len(theirs["scores"]), len(ours["scores"]))
        return Departure("detections", _SHARE, apart / max(total, 1), TOLERANCES["fp32"].unmatched_share)

    def _tensor(self, name: str) -> Tensor:
        return torch.from_numpy(self._outputs[name][: self._count]).float()

    def _rows(self, name: str) -> Tensor:
        """Those of the live proposals."""
        live = self._live.flatten()
        return torch.from_numpy(self._outputs[name][: len(live)]).float()[live]


def _error(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """The worst relative error. It is infinite if shapes differ or values are not finite."""
    errors = [
        float(((a - b).norm() / b.norm().clamp(min=1e-12)).nan_to_num(math.inf)) if a.shape == b.shape else math.inf
        for a, b in zip(ours, theirs, strict=True)
    ]
    return max(errors)


def _share_apart(ours: Tensor, theirs: Tensor, overlap: float) -> float:
    same = overlaps(ours.numpy(), theirs.numpy()) >= overlap
    alone = int((~same.any(axis=0)).sum() + (~same.any(axis=1)).sum())
    return alone / max(len(ours) + len(theirs), 1)


def _apart(theirs: Detections, ours: Detections) -> int:
    """How many differ. Where two scores tie, either box may win, and that can free or suppress two more."""
    pairing = pair_up(theirs, ours, TOLERANCES["fp32"])
    lone_theirs, lone_ours = (
        np.delete(found["scores"], rows[pairing.within])
        for found, rows in ((theirs, pairing.theirs), (ours, pairing.ours))
    )
    ties = int((np.abs(lone_theirs[:, None] - lone_ours) <= _TIED).any(axis=1).sum())
    # A shifted or relabelled box keeps its score too, but then nearly all do.
    excused = 3 * ties if ties <= pairing.within.sum() / 2 else 0
    return max(max(len(lone_theirs), len(lone_ours)) - excused, 0)

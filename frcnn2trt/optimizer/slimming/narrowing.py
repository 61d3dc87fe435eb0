"""Narrow models of any width, from one study of the original."""

from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch

from frcnn2trt.base.progress import Stage
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.exporter.eager import to_tensor
from frcnn2trt.graft.layer import takes_any_size
from frcnn2trt.model import eager
from frcnn2trt.model.eager import Batch
from frcnn2trt.model.wiring import Channels, Pyramid, in_rpn
from frcnn2trt.optimizer.slimming import algebra
from frcnn2trt.optimizer.slimming.distil import distil
from frcnn2trt.optimizer.slimming.statistics import gather_moments
from frcnn2trt.optimizer.slimming.targets import Errors, covering_classes, target_of
from frcnn2trt.optimizer.slimming.views import random_view
from frcnn2trt.optimizer.slimming.widths import Estimates, Widths
from frcnn2trt.optimizer.work import counting
from frcnn2trt.runtime.feed import fit_to_graph
from frcnn2trt.spec.contract import Contract
from frcnn2trt.static.description import Description
from frcnn2trt.static.wrapper import as_levels

MOST_IMAGES = 64  # to learn from
VIEWS = 96
STEPS = 400
_VIEWS_FOR_MOMENTS = 16


@dataclass(frozen=True)
class Narrowed:
    model: Description
    widths: dict[str, Any]  # keys of the config's `model` section
    giga_operations: float  # of its layers, for the first image


class Narrower:
    """It runs on the device that `original` is on. Beside the FPN, it narrows only the layers in `hidden`."""

    def __init__(
        self,
        original: Description,
        pyramid: Pyramid | None,
        hidden: dict[str, Channels],
        batches: list[Batch],
        stage: Stage,
    ) -> None:
        self._original = original
        self._pyramid = pyramid
        self._rpn = in_rpn(hidden)
        linear = [pyramid.inner, pyramid.outer] if pyramid else []
        self._neck = [*linear, *self._rpn]
        generator = torch.Generator().manual_seed(0)
        self._targets = []
        for done, batch in enumerate(islice(cycle(batches), VIEWS)):
            stage.update("the original's answers", done, VIEWS)
            view = random_view(batch, original.preprocessing.resize, generator, takes_any_size(original.backbone))
            self._targets.append(target_of(original, view, generator))
        self._errors = Errors(original, self._targets)
        studied = covering_classes(self._targets, _VIEWS_FOR_MOMENTS)
        moments = gather_moments(original, pyramid, list(hidden.values()), studied, self._errors, stage)
        # A layer that these images never used keeps its width, since nothing is known of it.
        seen = [each for each in hidden.values() if each in self._rpn or moments[each].gradients.any()]
        rankings = {each: algebra.principal_components(moments[each]) for each in linear}
        rankings |= {each: algebra.best_channels(moments[each]) for each in seen}
        self._estimates = Estimates(rankings, layer_operations(original, batches[0]))

    @property
    def own_operations(self) -> float:
        return self._estimates.operations({})

    def narrowed(self, width: int, stage: Stage) -> Narrowed:
        """With an FPN and an RPN of this width."""
        estimates = self._estimates
        widths = estimates.with_hidden_layers(self._neck, width)
        widths = {each: count for each, count in widths.items() if count < estimates.own(each)}
        model = self._original.copy()
        for channels, count in widths.items():
            algebra.reduce(model.layers, channels, estimates.rankings[channels], count)
        model = placed(model, next(self._original.layers.parameters()).device)
        changed = {name for each in widths for name in (*(writer.layer for writer in each.writers), *each.readers)}
        distil(model, changed, self._targets, self._errors, STEPS, stage)
        return Narrowed(model, self._config_keys(model, widths), estimates.operations(widths))

    def _config_keys(self, model: Description, widths: Widths) -> dict[str, Any]:
        rpn = {each.name: each.width_in(model.layers) for each in self._rpn}
        hidden = {each.name: count for each, count in widths.items() if each not in self._neck}
        rpn_width = max(rpn.values(), default=None)
        return {
            "fpn_channels": widths[self._pyramid.outer] if self._pyramid else None,
            "rpn_channels": rpn_width,
            "hidden_channels": hidden | {name: count for name, count in rpn.items() if count != rpn_width} or None,
        }


def placed(model: Description, device: torch.device) -> Description:
    """The same layers, moved. Convolutions are quickest with the channels last."""
    model.layers.to(device=device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def read_batches(model: Description, contract: Contract, images: ImageFiles) -> list[Batch]:
    """The images to learn from, as the backbone reads it."""
    device = next(model.layers.parameters()).device
    frames = (fit_to_graph(frame, contract) for _, frame in images.spread(MOST_IMAGES).read(contract.pixels))
    return [eager.preprocess(model.preprocessing, [to_tensor(each, contract).to(device)]) for each in frames]


@torch.no_grad()
def layer_operations(model: Description, batch: Batch) -> dict[str, float]:
    """GFLOP, as in the graph, where the heads always run on full lists of proposals and detections."""
    with counting(model.layers) as work:
        features = as_levels(model.backbone(batch.tensors))
        eager.rpn_maps(model, features)
    operations = Counter({name: each.giga_operations for name, each in work.items()})
    box = batch.tensors.new_tensor([[0, 0, 32, 32]])
    for prefix, head in model.heads_by_prefix.items():
        with counting(model.layers) as work:
            head.predictor(head.head(eager.pool(head.pooler, features, [box], batch)))
        runs = model.proposals.post_nms_top_n if prefix.startswith("box") else model.detections.detections_per_img
        operations.update({name: each.giga_operations * runs for name, each in work.items()})
    return dict(operations)

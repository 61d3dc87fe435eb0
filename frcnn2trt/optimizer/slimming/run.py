"""A slimming from end to end."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from frcnn2trt.base.errors import InputError, counted
from frcnn2trt.base.progress import Progress
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.exporter import pipeline
from frcnn2trt.exporter.pipeline import Prepared
from frcnn2trt.graft.layer import traced_in
from frcnn2trt.judge.losses import Limits
from frcnn2trt.model.wiring import hidden_layers, in_rpn, pyramid_of
from frcnn2trt.optimizer.evaluator import (
    FEWEST_IMAGES,
    Evaluator,
    NothingDetectedError,
    detector,
    labelled_images,
    record,
)
from frcnn2trt.optimizer.slimming.algebra import refuse_unless_linear
from frcnn2trt.optimizer.slimming.files import SlimFiles, SlimModel
from frcnn2trt.optimizer.slimming.narrowing import MOST_IMAGES, VIEWS, Narrower, placed, read_batches
from frcnn2trt.optimizer.slimming.result import Slimming, TriedWidth
from frcnn2trt.optimizer.slimming.widths import MULTIPLE, widths_to_try
from frcnn2trt.spec.config import Config
from frcnn2trt.static.description import Description
from frcnn2trt.verify.evidence import Evidence

_CHOOSING_SHARE = 2 / 3  # more than half, because it learns from these too


def run_slimming(
    config: Config, channels: int | None, evidence: Evidence, limits: Limits, files: SlimFiles, progress: Progress
) -> Slimming:
    """With `channels`, the FPN and the RPN get that width, whatever it costs."""
    if channels is None:
        labelled_images(evidence)
    prepared = pipeline.prepare(config, progress)
    contract = prepared.static.contract
    layers = prepared.built.model
    hidden = hidden_layers(layers)
    # A C4, DC5 or grafted model has no FPN to narrow, so its RPN's width stands for the whole.
    pyramid = pyramid_of(layers) if hasattr(layers.backbone, "fpn") or not in_rpn(hidden) else None
    own = pyramid.outer.width_in(layers) if pyramid else max(each.width_in(layers) for each in in_rpn(hidden))
    if (channels or MULTIPLE) >= own:
        narrowest = f"--channels {channels}" if channels else f"{MULTIPLE}, the least that slim makes,"
        raise InputError(
            f"The model's {'FPN' if pyramid else 'RPN'} has {own} channels, so {narrowest} is no narrower."
        )
    original = placed(prepared.built.description.copy(), _device())
    assert evidence.files is not None
    if pyramid:
        refuse_unless_linear(original.backbone, read_batches(original, contract, evidence.files.spread(1))[0].tensors)

    evaluator = _evaluator(prepared, original, evidence, is_needed=channels is None, progress=progress)
    choosing, confirming = (
        evaluator.split(_CHOOSING_SHARE, MOST_IMAGES) if evaluator else (evidence.files, evidence.files)
    )
    if evaluator is None:  # images that can measure nothing cannot tell which hidden channels are spare
        hidden = {each.name: each for each in in_rpn(hidden)}
    with progress.stage("Study") as stage:
        narrower = Narrower(original, pyramid, hidden, read_batches(original, contract, choosing), stage)
        stage.result = f"{VIEWS} views of {counted(min(len(choosing.paths), MOST_IMAGES), 'image')}, on {_device()}"
    result = Slimming(own, narrower.own_operations, limits, channels is None, list((evaluator or evidence).notes))
    if traced_in(original.backbone):
        result.notes.append("A grafted backbone and neck stay as they are, so only the RPN and the heads are narrowed.")
    trials = _Trials(prepared, narrower, evaluator, choosing, confirming, progress)
    result.winner = trials.confirmed(channels) if channels else trials.narrowest(widths_to_try(own), limits)
    result.trials = list(trials.made.values())
    if evaluator:
        result.notes.append(
            f"Losses are against {'the annotations' if evidence.dataset else 'those labels'}. It learnt and chose on "
            f"{len(choosing.paths)} images and confirmed on {len(confirming.paths)} others; ± is two standard errors."
        )
    if result.winner:
        result.caveats += _caveats(result.winner, evaluator, limits)
        summary = [result.conclusion(), *result.notes, *result.caveats]
        result.files = files.write(trials.models[result.winner.channels], summary)
    return result


@dataclass
class _Trials:
    """Each width is narrowed and distilled once, when it is first needed."""

    prepared: Prepared
    narrower: Narrower
    evaluator: Evaluator | None
    choosing: ImageFiles
    confirming: ImageFiles
    progress: Progress
    made: dict[int, TriedWidth] = field(default_factory=dict)
    models: dict[int, SlimModel] = field(default_factory=dict)

    def narrowest(self, widths: list[int], limits: Limits) -> TriedWidth | None:
        """The first set of images only finds where to start, so there a width gets the benefit of the doubt.

        It must then keep the limits on the other images, and on all together. If it does not, the next is tried.
        """
        first = bisect_left(widths, True, key=lambda width: self._trial(width).may_hold(limits))
        for width in widths[first:]:
            if self._trial(width).may_hold(limits) and not self.confirmed(width).excess(limits):
                return self.made[width]
        return None

    def confirmed(self, width: int) -> TriedWidth:
        """This measures the model that is built from the very weights and keys that would be written."""
        trial = self._trial(width)
        model = placed(self.models[width].rebuilt(self.prepared.config).copy(), _device())
        if self.evaluator:
            with self.progress.stage("Confirm") as stage:
                contract = self.prepared.static.contract
                found = record(detector(model, contract), self.evaluator.images, contract, stage)
                trial.confirming = self.evaluator.losses_in(found, self.confirming)
                trial.losses = self.evaluator.losses_in(found, self.evaluator.images)
                stage.result = f"{width} channels lose {trial.confirming.map.loss} mAP on the other images"
        return trial

    def _trial(self, width: int) -> TriedWidth:
        if width not in self.made:
            with self.progress.stage("Narrow") as stage:
                narrowed = self.narrower.narrowed(width, stage)
                trial = TriedWidth(narrowed.widths, narrowed.giga_operations)
                stage.result = f"{width} channels, {trial.giga_operations:.3g} GFLOP"
                if self.evaluator:
                    detect = detector(narrowed.model, self.prepared.static.contract)
                    trial.choosing = self.evaluator.losses(detect, self.choosing, stage)
                    stage.result += f", loses {trial.choosing.map.loss} mAP"
                self.models[width] = SlimModel.of(self.prepared, narrowed.model, narrowed.widths)
                self.made[width] = trial
        return self.made[width]


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _evaluator(
    prepared: Prepared, original: Description, evidence: Evidence, is_needed: bool, progress: Progress
) -> Evaluator | None:
    """None if the images can measure nothing, and the user has chosen the width."""
    if not is_needed and not evidence.dataset and evidence.count < FEWEST_IMAGES:
        return None
    try:
        return Evaluator.measure(prepared, original, prepared.static.contract, evidence, False, progress)
    except NothingDetectedError:
        if is_needed:
            raise
        return None


def _caveats(winner: TriedWidth, evaluator: Evaluator | None, limits: Limits) -> Iterator[str]:
    if evaluator is None or winner.confirming is None or winner.losses is None:
        yield (
            f"What this width costs was NOT measured: that takes {FEWEST_IMAGES} or more images in which the original "
            "finds objects with confidence."
        )
        return
    if excess := winner.excess(limits):
        yield f"At the width that you chose it {excess}. Without --channels, slim would keep within {limits}."
    else:
        yield from winner.confirming.doubts(limits)
    yield from evaluator.unprotected(winner.losses)

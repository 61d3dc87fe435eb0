"""Scoring many choices in PyTorch. One pass through the backbone serves all of one resolution."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from frcnn2trt.autoconfig.fit import StoredHead
from frcnn2trt.base.progress import Stage
from frcnn2trt.data.annotations import Dataset
from frcnn2trt.exporter.eager import to_tensor
from frcnn2trt.exporter.pipeline import Prepared
from frcnn2trt.judge.accuracy import Scorecard
from frcnn2trt.measure.plan import work_of
from frcnn2trt.model.torchvision.adjust import anchors_of_levels, set_options
from frcnn2trt.optimize.tuning.choices import Choice
from frcnn2trt.runtime.feed import fit_to_graph, size_of
from frcnn2trt.static.layers import private_copy
from frcnn2trt.static.suppression import FULL_ROUNDS
from frcnn2trt.static.wrapper import as_levels
from frcnn2trt.verify.reference import final_stage, in_frame

_HALF = 2  # bytes


@dataclass(frozen=True)
class Scored:
    choice: Choice
    scorecard: Scorecard
    map: float
    work: float  # an estimate of the plan's, in FP16


class Sweep:
    def __init__(self, prepared: Prepared) -> None:
        self._model, self._probe = private_copy(prepared.built.model), prepared.static.probe
        # Boxes decide here. The finalists are judged on masks and keypoints too.
        self._contract = prepared.static.contract.model_copy(
            update={"mask_size": None, "keypoints": None, "vectors": {}}
        )
        rpn = self._model.rpn
        self._head, self._anchors, rpn.head = rpn.head, rpn.anchor_generator, StoredHead()
        rpn._forward_pre_hooks.clear()  # the levels are chosen here
        self._work, self._account = defaultdict[Any, float](float), "backbone"
        for layer in (*self._model.modules(), *self._head.modules()):
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.register_forward_hook(self._count_work)

    @torch.no_grad()
    def score(self, choices: Sequence[Choice], dataset: Dataset, stage: Stage) -> list[Scored]:
        """They share one resolution. Of those with the same candidates, the one with most proposals comes first."""
        model, (min_size, max_size) = self._model, choices[0].limits
        set_options(model, {"min_size": min_size, "max_size": max_size})
        model.roi_heads.box_roi_pool.scales = None
        scorecards = {choice: Scorecard(dataset.annotations, self._contract) for choice in choices}
        self._work.clear()
        for done, (name, frame) in enumerate(dataset.images.read(self._contract.pixels)):
            stage.update(f"min_size {min_size}", done, len(dataset.images.paths))
            for choice, found in self._detect(frame, choices).items():
                scorecards[choice].add(name, size_of(frame), found)
        images = len(dataset.images.paths)
        return [Scored(each, card, card.map(), self._estimate(each, images)) for each, card in scorecards.items()]

    def _detect(self, frame: np.ndarray, choices: Sequence[Choice]) -> dict[Choice, Any]:
        model, heads, results = self._model, self._model.roi_heads, {}
        batch, _ = model.transform([to_tensor(fit_to_graph(frame, self._contract), self._contract)])
        features = self._charged("backbone", lambda: as_levels(model.backbone(batch.tensors)))
        names, sizes = self._probe.proposing_levels, batch.image_sizes
        needed = sorted({level for choice in choices for level in choice.levels})
        maps = {level: self._charged(level, partial(self._head, [features[names[level]]])) for level in needed}
        for (levels, per_level), alike in groupby(choices, lambda choice: (choice.levels, choice.per_level)):
            group = list(alike)
            set_options(model, {"rpn_pre_nms_top_n_test": per_level, "rpn_post_nms_top_n_test": group[0].proposals})
            model.rpn.anchor_generator = anchors_of_levels(self._anchors, levels)
            model.rpn.head.result = tuple([maps[level][part][0] for level in levels] for part in (0, 1))
            (proposals,), _ = model.rpn(batch, {names[level]: features[names[level]] for level in levels})
            pooled = heads.box_roi_pool(features, [proposals], sizes)
            logits, deltas = self._charged("head", partial(self._predict, pooled))
            self._work["proposals"] += len(proposals)
            for choice in group:  # fewer proposals are the first of more
                first = slice(choice.proposals)
                (found,) = final_stage(heads, logits[first], deltas[first], [proposals[first]], sizes)
                results[choice] = in_frame(found, sizes[0], frame, self._contract)
        return results

    def _predict(self, pooled: Tensor) -> Any:
        return self._model.roi_heads.box_predictor(self._model.roi_heads.box_head(pooled))

    def _charged(self, account: Any, run: Any) -> Any:
        self._account = account
        return run()

    def _count_work(self, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        weights = 0 if self._account == "head" else layer.weight.numel()  # the head's are the same for every choice
        megabytes = _HALF * (inputs[0].numel() + output.numel() + weights) / 1e6
        self._work[self._account] += work_of(megabytes, 2 * output.numel() * layer.weight[0].numel() / 1e9)

    def _estimate(self, choice: Choice, images: int) -> float:
        network = sum(self._work[account] for account in ("backbone", *choice.levels)) / images
        pooled = _HALF * self._probe.feature_channels * np.prod(self._probe.pooling.settings.output_size) / 1e6
        per_proposal = self._work["head"] / max(self._work["proposals"], 1) + float(pooled)
        return network + choice.proposals * per_proposal + FULL_ROUNDS * len(choice.levels) * choice.per_level**2 / 1e6

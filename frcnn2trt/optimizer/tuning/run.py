"""A tuning from end to end."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from frcnn2trt.base.errors import InputError
from frcnn2trt.base.progress import SILENT, Progress
from frcnn2trt.engine.backend import open_backend
from frcnn2trt.exporter import pipeline
from frcnn2trt.graft.layer import takes_any_size
from frcnn2trt.judge.losses import Limits, Losses
from frcnn2trt.optimizer.config_text import changed
from frcnn2trt.optimizer.evaluator import Evaluator, labelled_images
from frcnn2trt.optimizer.tuning.finalists import (
    Finalist,
    budget_values,
    export_finalist,
    gains_from_int8,
    why_not_timed,
)
from frcnn2trt.optimizer.tuning.result import Exported, Tuning
from frcnn2trt.optimizer.tuning.search import search
from frcnn2trt.reference.run import measure_prepared
from frcnn2trt.runtime.loading import open_detector
from frcnn2trt.spec.config import Config
from frcnn2trt.spec.limits import limits_for_verify
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.run import verify

_SAME_COST = 1.03  # a finalist must be cheaper than a safer one by more than this ratio
_SAFEST_FIRST = ("fp32", "fp16", "int8")
_NO_INT8 = "INT8 is not tried. It pays only with classic TensorRT, and that must be measured on its GPU."


def run_tuning(
    config: Config, baseline: Config | None, evidence: Evidence, limits: Limits, progress: Progress
) -> Tuning:
    """Losses count from `baseline`, or else from the config itself."""
    labelled_images(evidence)
    why_not = why_not_timed(config)
    if why_not:
        open_backend("rtx")  # its plan is the measure, so say now if it is missing
    prepared = pipeline.prepare(config, progress)
    original = pipeline.prepare(baseline, progress) if baseline else prepared
    same_weights = original.sources["weights"] == prepared.sources["weights"]
    model = original.built.description.copy()
    evaluator = Evaluator.measure(original, model, prepared.static.contract, evidence, same_weights, progress)
    result = Tuning(search(prepared.static, evaluator, limits, progress), limits, why_not, list(evaluator.notes))
    if not takes_any_size(prepared.built.description.backbone):
        result.notes.append("The grafted backbone's trace holds only at its own size, so the resolution stays.")
    with tempfile.TemporaryDirectory() as folder:
        _Final(config, evaluator, evidence, result, Path(folder), progress).run()
    if result.winner and result.winner.losses:
        result.notes += evaluator.unprotected(result.winner.losses)
    return result


@dataclass
class _Final:
    """Exports the confirmed choices, until one is worth having and passes. It fills `result` in."""

    config: Config
    evaluator: Evaluator
    evidence: Evidence
    result: Tuning
    folder: Path
    progress: Progress

    def run(self) -> None:
        self._export({})[1].outcome = "the config as it is"
        with_int8 = gains_from_int8(self.config, timed=not self.result.why_not_timed)
        if not with_int8 and self.config.precision != "int8":
            self.result.notes.append(_NO_INT8)
        for values, confirmed in self._candidates():
            contest = []
            for precision in self._precisions(with_int8):
                try:
                    contest.append(self._export(values | precision))
                except InputError as error:
                    self.progress.notice(f"{precision['precision']} is left out. {error}")
            with_int8 = False  # it is slow to export, so it is tried once
            for finalist, row in in_order_of_preference(contest):
                row.confirmed = confirmed
                row.outcome = self._outcome(finalist, row)
            if self.result.winner:
                return

    def _candidates(self) -> Iterator[tuple[dict[str, Any], Losses | None]]:
        """The confirmed choices, the least work first, and then the model's own counts. Each comes with its budgets."""
        found = self.result.search
        confirmed = [(each.scored.choice, each.losses) for each in found.confirmations if not each.excess]
        assert self.evidence.files is not None
        for choice, losses in [*confirmed, (found.own.choice, None)]:
            values = choice.values(found.own.choice, self.config)
            with self.progress.stage("Budgets") as stage:
                budgets = budget_values(changed(self.config, values), self.evidence.files, stage)
                stage.result = ", ".join(f"{key} {value}" for key, value in budgets.items())
            yield values | budgets, losses

    def _precisions(self, with_int8: bool) -> Iterator[dict[str, Any]]:
        if self.config.precision == "fp32":
            yield {"precision": "fp32"}
        yield {"precision": "fp16"}
        if with_int8 or self.config.precision == "int8":
            images = {"calibration.images": str(self.evaluator.images.root.absolute())}
            yield {"precision": "int8"} | ({} if self.config.calibration.images else images)

    def _export(self, values: dict[str, Any]) -> tuple[Finalist, Exported]:
        rows = self.result.rows
        with self.progress.stage("Finalist") as stage:
            timed = not self.result.why_not_timed
            finalist = export_finalist(self.config, values, self.folder / str(len(rows)), self.evaluator.images, timed)
            rows.append(Exported.of(finalist))
            stage.result = f"{rows[-1].settings}: {rows[-1].cost_text}"
        return finalist, rows[-1]

    def _outcome(self, finalist: Finalist, row: Exported) -> str:
        if self.result.winner:
            return "not needed"
        if _SAME_COST * row.cost > self.result.rows[0].cost:
            return "no faster"
        with (
            self.progress.stage("Accuracy") as stage,
            open_detector(finalist.source, "auto", "rgb", SILENT) as graph,
        ):
            row.losses = self.evaluator.losses(lambda frame: graph.detect([frame])[0], self.evaluator.images, stage)
            stage.result = f"mAP {row.losses.map.after:.3f}, against {row.losses.map.before:.3f}"
        if excess := row.losses.excess(self.result.limits):
            return excess
        baseline = self.evaluator.baseline
        is_estimated = self.evaluator.copies > 1
        evidence = replace(
            self.evidence, **limits_for_verify(self.result.limits.mean, self.evidence.max_class_drop, is_estimated)
        )
        measure = partial(measure_prepared, finalist.prepared, finalist.source, evidence, baseline)
        report = verify(finalist.source, evidence, self.progress, measure, baseline)
        if not report.passed:
            return f"fails: {report.failures[0].kind.value}"
        self.result.winner = row
        return "chosen"


def in_order_of_preference(contest: list[tuple[Finalist, Exported]]) -> list[tuple[Finalist, Exported]]:
    """The cheapest first. Of two that cost about the same, the higher precision."""
    return sorted(
        contest, key=lambda pair: pair[1].cost * _SAME_COST ** _SAFEST_FIRST.index(pair[1].values["precision"])
    )

"""A tuning from end to end."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from frcnn2trt.base.errors import InputError
from frcnn2trt.base.progress import Progress
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.engine.backend import open_backend
from frcnn2trt.exporter import pipeline
from frcnn2trt.judge.accuracy import Loss
from frcnn2trt.optimize.tuning.finalists import Finalist, budget_values, changed, export_finalist, why_not_timed
from frcnn2trt.optimize.tuning.result import Exported, Tuning
from frcnn2trt.optimize.tuning.search import FEWEST_IMAGES, Search, search
from frcnn2trt.proof.evidence import Evidence
from frcnn2trt.spec.config import Config
from frcnn2trt.verify.baseline import measure_baseline
from frcnn2trt.verify.run import verify_source

_WORTH_HAVING = 0.97  # of the config's own cost


def run_tuning(config: Config, evidence: Evidence, progress: Progress) -> Tuning:
    images, why_not = evidence.images, why_not_timed(config)
    assert isinstance(images, ImageFiles)
    if evidence.count < FEWEST_IMAGES:
        raise InputError(
            f"{evidence.count} images are too few to choose on some and confirm on others. Give 100 or more."
        )
    if why_not:
        open_backend("rtx")  # its plan is the measure, so say now if it is missing
    prepared = pipeline.prepare(config, progress)
    evidence, standard = measure_baseline(prepared, evidence, progress)
    assert evidence.dataset is not None
    found = search(prepared, evidence.dataset, evidence.max_map_drop, progress)
    result = Tuning(found, evidence.max_map_drop, why_not, evidence.notes)
    with tempfile.TemporaryDirectory() as folder:

        def export(values: dict[str, Any]) -> Finalist:
            with progress.stage("Finalist") as stage:
                finalist = export_finalist(config, values, Path(folder, str(len(result.rows))), images, not why_not)
                result.rows.append(row := Exported.of(finalist))
                stage.result = f"{row.settings}: {row.cost_text}"
            return finalist

        own = export({})
        own_row, result.rows[0].outcome = result.rows[0], "the config as it is"
        for values, loss in _candidates(config, found, images, progress):
            contest = []
            for precision in _precisions(config, images, with_int8=len(result.rows) == 1):
                try:
                    contest.append((export(values | precision), result.rows[-1]))
                except InputError as error:
                    progress.notice(f"{precision['precision']} is left out. {error}")
            for finalist, row in sorted(contest, key=lambda pair: pair[0].cost):
                row.loss = loss
                if result.winner or finalist.cost > _WORTH_HAVING * own.cost:
                    row.outcome = "slower" if result.winner else "no faster"
                    continue
                built = finalist.prepared
                report = verify_source(built.built.user, built.static, finalist.source, evidence, progress, standard)
                row.map, own_row.map = min(report.accuracy[name].map for name in report.artefacts), standard.map
                row.outcome = "chosen" if report.passed else f"fails: {report.failures[0].kind.value}"
                if report.passed:
                    result.winner = row
            if result.winner:
                break
    return result


def _candidates(
    config: Config, found: Search, images: ImageFiles, progress: Progress
) -> Iterator[tuple[dict[str, Any], Loss | None]]:
    """The confirmed choices, the least work first, and then the model's own counts. Each comes with its budgets."""
    own = found.own.choice
    confirmed = [(each.scored.choice, each.loss) for each in found.confirmations if each.holds]
    for choice, loss in [*confirmed, (own, None)]:
        values = choice.values(own, config)
        with progress.stage("Budgets") as stage:
            values |= (budgets := budget_values(changed(config, values), images, stage))
            stage.result = ", ".join(f"{key} {value}" for key, value in budgets.items())
        yield values, loss


def _precisions(config: Config, images: ImageFiles, with_int8: bool) -> list[dict[str, Any]]:
    """INT8 is slow to export, so it is tried once, unless the config has it already."""
    calibration = {} if config.calibration.images else {"calibration.images": str(images.root.absolute())}
    int8 = [{"precision": "int8", **calibration}] if with_int8 or config.precision == "int8" else []
    return [{"precision": "fp16"}, *int8, *([{"precision": "fp32"}] if config.precision == "fp32" else [])]

"""What a tuning found, as tables, sentences, a page and a config."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from frcnn2trt.base.templates import render
from frcnn2trt.base.version import __version__
from frcnn2trt.judge.losses import Limits, Losses
from frcnn2trt.measure.plan import OPERATIONS_PER_BYTE, Plan
from frcnn2trt.optimizer.config_text import changed, config_text
from frcnn2trt.optimizer.tuning.choices import Choice
from frcnn2trt.optimizer.tuning.finalists import Finalist
from frcnn2trt.optimizer.tuning.search import TuningSearch
from frcnn2trt.optimizer.tuning.sweep import Scored
from frcnn2trt.spec.config import Config

HEADING = f"# Tuned by frcnn2trt {__version__}."
_BUDGETS = ("graph.nms_rounds", "graph.candidates", "graph.undecided", "graph.pooling_cells")
_REASONS = {
    "model.proposal_levels": "the levels that propose boxes, from 0, the finest",
    **dict.fromkeys(_BUDGETS, "a margin over what the images used"),
}


@dataclass
class Exported:
    """An exported config."""

    values: dict[str, Any]
    settings: str
    cost: float
    plan: Plan | None
    confirmed: Losses | None = None  # on the confirming images, in PyTorch
    losses: Losses | None = None  # of the graph itself, on all images
    outcome: str = ""

    @staticmethod
    def of(finalist: Finalist) -> "Exported":
        prepared = finalist.prepared
        settings = f"{prepared.config.precision}, {Choice.of(prepared.built.description)}"
        return Exported(finalist.values, settings, finalist.cost, finalist.plan)

    @property
    def map(self) -> float | None:
        return self.losses.map.after if self.losses else None

    @property
    def cost_text(self) -> str:
        if self.plan:
            return f"{self.plan.megabytes:,.0f} MB, {self.plan.giga_operations:,.1f} GFLOP"
        return f"{self.cost:.2f} ms"


@dataclass
class Tuning:
    search: TuningSearch
    limits: Limits
    why_not_timed: str | None
    notes: list[str]
    rows: list[Exported] = field(default_factory=list)  # the config's own first
    winner: Exported | None = None

    @property
    def limit(self) -> float:
        return self.limits.mean

    def front(self) -> list[Scored]:
        """The choices that no other beats in both work and mAP."""
        tried = self.search.tried
        return [each for each in tried if not any(other.work < each.work and other.map >= each.map for other in tried)]

    def search_table(self) -> list[list[str]]:
        search = self.search
        confirmed = {each.scored.choice: each for each in search.confirmations}
        shown = {each.choice: each for each in [*self.front(), *(one.scored for one in confirmed.values()), search.own]}
        rows = [["in PyTorch", "estimated work", "mAP lost, choosing", "mAP lost, confirming"]]
        for each in sorted(shown.values(), key=lambda each: each.work):
            verdict = ""
            if confirmation := confirmed.get(each.choice):
                verdict = "; ".join(filter(None, (str(confirmation.losses.map.loss), confirmation.excess)))
            share = each.work / search.own.work
            rows.append([str(each.choice), f"{share:.2f}", f"{search.original_map - each.map:+.3f}", verdict])
        return rows

    def finalist_table(self) -> list[list[str]]:
        rows = [["exported", "plan" if self.why_not_timed else "engine", "cost", "mAP, all images", ""]]
        for row in self.rows:
            accuracy = "" if row.map is None else f"{row.map:.3f}"
            rows.append([row.settings, row.cost_text, f"{row.cost / self.rows[0].cost:.2f}", accuracy, row.outcome])
        return rows

    def facts(self) -> list[str]:
        choosing = len(self.search.choosing.paths)
        confirming = len(self.search.confirming.paths)
        facts = [
            *self.notes,
            f"It chose on {choosing} images and confirmed on {confirming} others; ± is two standard errors.",
        ]
        if self.why_not_timed:
            facts.append(
                f"Cost is the work in TensorRT-RTX's plan, with {OPERATIONS_PER_BYTE} operations counted as a byte. "
                f"It is not a time: no engine ran, because {self.why_not_timed}."
            )
        else:
            facts.append("Cost is the engine's measured time on this GPU.")
        if self.winner and (losses := self.winner.confirmed or self.winner.losses):
            facts += losses.doubts(self.limits)
        return facts

    def conclusion(self) -> str:
        if self.winner is None:
            return f"Nothing is faster within a loss of {self.limits}, so no config is written."
        return f"Chosen: {self.winner.settings}, at {self.winner.cost / self.rows[0].cost:.2f} of the config's cost."

    def to_html(self) -> str:
        return render("optimizer/tuning/page.html", tuning=self)

    def to_yaml(self, config: Config, folder: Path) -> str:
        """The winner, as a change to `config`. `folder` is where it will be saved."""
        assert self.winner is not None
        comments = {key: "; ".join(filter(None, ("tuned", _REASONS.get(key)))) for key in self.winner.values}
        tuned = changed(config, self.winner.values)
        return config_text(tuned, folder, HEADING, [self.conclusion(), *self.facts()], comments)

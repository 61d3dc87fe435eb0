"""What a tuning found, as a table, sentences and a page."""

from dataclasses import dataclass, field
from typing import Any

from frcnn2trt.base.templates import render
from frcnn2trt.judge.accuracy import Loss
from frcnn2trt.measure.plan import OPERATIONS_PER_BYTE, Plan
from frcnn2trt.optimize.tuning.choices import Choice
from frcnn2trt.optimize.tuning.finalists import Finalist
from frcnn2trt.optimize.tuning.search import Search


@dataclass
class Exported:
    """An exported config."""

    values: dict[str, Any]
    settings: str
    cost: float
    plan: Plan | None
    loss: Loss | None = None  # on the confirming images, in PyTorch
    map: float | None = None  # of the graph itself, on all images
    outcome: str = ""

    @staticmethod
    def of(finalist: Finalist) -> "Exported":
        prepared = finalist.prepared
        settings = f"{prepared.config.precision}, {describe(Choice.of(prepared.built.model))}"
        return Exported(finalist.values, settings, finalist.cost, finalist.plan)

    @property
    def cost_text(self) -> str:
        return (
            f"{self.plan.megabytes:,.0f} MB, {self.plan.giga_operations:,.1f} GFLOP"
            if self.plan
            else f"{self.cost:.2f} ms"
        )


@dataclass
class Tuning:
    search: Search
    limit: float
    why_not_timed: str | None
    notes: list[str]
    rows: list[Exported] = field(default_factory=list)  # the config's own first
    winner: Exported | None = None

    def front(self) -> list[Any]:
        """The choices that no other beats in both work and mAP, by rising work."""
        tried = self.search.tried
        beaten = [any(other.work < each.work and other.map >= each.map for other in tried) for each in tried]
        return sorted(
            (each for each, is_beaten in zip(tried, beaten, strict=True) if not is_beaten), key=lambda each: each.work
        )

    def search_table(self) -> list[list[str]]:
        own, confirmed = self.search.own, {each.scored.choice: each for each in self.search.confirmations}
        shown = {each.choice: each for each in [*self.front(), *(each.scored for each in confirmed.values()), own]}
        rows = [["in PyTorch", "estimated work", "mAP lost, choosing", "mAP lost, confirming"]]
        for each in sorted(shown.values(), key=lambda each: each.work):
            loss = str(confirmed[each.choice].loss) if each.choice in confirmed else ""
            rows.append([describe(each.choice), f"{each.work / own.work:.2f}", f"{own.map - each.map:+.3f}", loss])
        return rows

    def finalist_table(self) -> list[list[str]]:
        rows = [["exported", "plan" if self.why_not_timed else "engine", "cost", "mAP, all images", ""]]
        for row in self.rows:
            accuracy = "" if row.map is None else f"{row.map:.3f}"
            rows.append([row.settings, row.cost_text, f"{row.cost / self.rows[0].cost:.2f}", accuracy, row.outcome])
        return rows

    def facts(self) -> list[str]:
        choosing, confirming = self.search.images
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
        if self.winner and (loss := self.winner.loss) and loss.value + loss.margin > self.limit:
            facts.append(
                f"These images are too few to be sure: the true loss could be {loss.value + loss.margin:.3f}, and the "
                f"limit is {self.limit:g}. Four times as many halve that margin."
            )
        return facts

    def conclusion(self) -> str:
        if self.winner is None:
            return f"Nothing is faster within a loss of {self.limit:g} mAP, so no config is written."
        return f"Chosen: {self.winner.settings}, at {self.winner.cost / self.rows[0].cost:.2f} of the config's cost."

    def to_html(self) -> str:
        return render("optimize/tuning/page.html", tuning=self, describe=describe)


def describe(choice: Choice) -> str:
    return (
        f"min_size {choice.limits[0]}, {len(choice.levels)} levels × {choice.per_level}, {choice.proposals} proposals"
    )

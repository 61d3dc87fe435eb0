"""What a slimming found, as tables and sentences."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from frcnn2trt.base.errors import counted
from frcnn2trt.judge.losses import Limits, Losses


@dataclass
class TriedWidth:
    """One narrow model."""

    widths: dict[str, Any]  # keys of the config's `model` section
    giga_operations: float
    choosing: Losses | None = None  # on the images that it learnt from
    confirming: Losses | None = None  # on the others
    losses: Losses | None = None  # on all

    @property
    def channels(self) -> int:
        """Of the FPN and the RPN, or of the RPN where there is no FPN."""
        return self.widths["fpn_channels"] or self.widths["rpn_channels"]

    @property
    def hidden_layers(self) -> int:
        """How many were narrowed."""
        return len(self.widths["hidden_channels"] or ())

    def may_hold(self, limits: Limits) -> bool:
        return self.choosing is None or self.choosing.may_hold(limits)

    def excess(self, limits: Limits) -> str | None:
        """What is past its limit, in words. Once a trial is confirmed, all images count in place of the first set."""
        measured = (self.losses or self.choosing, self.confirming)
        return next(filter(None, (each.excess(limits) for each in measured if each)), None)


@dataclass
class Slimming:
    own_channels: int
    own_giga_operations: float
    limits: Limits
    is_search: bool  # the limits chose the width, and the user did not
    notes: list[str]
    trials: list[TriedWidth] = field(default_factory=list)
    winner: TriedWidth | None = None
    caveats: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # those written

    def table(self) -> list[list[str]]:
        rows = [["channels", "hidden layers", "GFLOP", "mAP lost: choosing", "confirming", "all", ""]]
        for each in sorted(self.trials, key=lambda each: each.channels):
            losses = [str(part.map.loss) if part else "" for part in (each.choosing, each.confirming, each.losses)]
            outcome = "chosen" if each is self.winner else each.excess(self.limits) or "not needed"
            rows.append([str(each.channels), str(each.hidden_layers), f"{each.giga_operations:.3g}", *losses, outcome])
        return [*rows, [str(self.own_channels), "0", f"{self.own_giga_operations:.3g}", "", "", "", "the original"]]

    def conclusion(self) -> str:
        if self.winner is None:
            return f"Nothing narrower holds within a loss of {self.limits}, so nothing is written."
        widths = f"{self.winner.channels} channels for {self.own_channels}"
        if self.winner.hidden_layers:
            widths += f", and {counted(self.winner.hidden_layers, 'hidden layer')} narrowed"
        share = self.winner.giga_operations / self.own_giga_operations
        loss = f" It loses {self.winner.losses.map.loss} mAP." if self.winner.losses else ""
        return f"Chosen: {widths}, at {share:.2f} of the original's operations.{loss}"

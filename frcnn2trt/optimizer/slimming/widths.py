"""Choosing how wide each layer stays, from estimates of what its channels cost and what they are worth."""

from collections.abc import Mapping
from dataclasses import dataclass

from frcnn2trt.model.wiring import Channels
from frcnn2trt.optimizer.slimming.algebra import Ranking

MULTIPLE = 16  # of every new width, for tensor cores

Widths = dict[Channels, int]


def widths_to_try(own: int) -> list[int]:
    """For the FPN, rising: 16, 32, 48, 64, 96, 128, 192 and so on. Finer steps would drown in the noise."""
    steps = {MULTIPLE * each << power for power in range(own.bit_length()) for each in (1, 3)}
    return sorted(width for width in steps if width < own)


@dataclass(frozen=True)
class Estimates:
    rankings: Mapping[Channels, Ranking]
    layer_operations: Mapping[str, float]  # GFLOP of each of the original's layers

    def own(self, channels: Channels) -> int:
        return len(self.rankings[channels].mixtures)

    def operations(self, widths: Widths) -> float:
        layers = dict(self.layer_operations)
        for channels, width in widths.items():
            for name in (*(each.layer for each in channels.writers), *channels.readers):
                layers[name] *= width / self.own(channels)
        return sum(layers.values())

    def loss(self, widths: Widths) -> float:
        return sum(float(self.rankings[channels].losses[width]) for channels, width in widths.items())

    def all_at(self, group: list[Channels], width: int) -> Widths:
        return {each: min(width, self.own(each)) for each in group}

    def with_hidden_layers(self, neck: list[Channels], width: int) -> Widths:
        """The neck at `width`, and each other layer narrowed for as long as that is a better trade than the neck's.

        The neck's trade is the loss that its last 16 channels avoid, for the operations that they take.
        """
        widths = self.all_at(neck, width)
        wider = self.all_at(neck, width + MULTIPLE)
        price = (self.loss(widths) - self.loss(wider)) / (self.operations(wider) - self.operations(widths))
        for channels in self.rankings:
            if channels not in neck:
                options = [*range(MULTIPLE, self.own(channels), MULTIPLE), self.own(channels)]
                trials = [widths | {channels: each} for each in options]
                widths = min(trials, key=lambda each: self.loss(each) + price * self.operations(each))
        return widths

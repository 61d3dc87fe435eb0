"""The whole static model: tensors in, tensors out."""

from torch import Tensor, nn

from .detections import Detections, PluginInputs
from .proposals import Proposals


def as_levels(features: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    """A backbone with no FPN returns one tensor, which torchvision calls "0"."""
    return {"0": features} if isinstance(features, Tensor) else features


class StaticFasterRCNN(nn.Module):
    """Rejected boxes are masked, never removed. The children's names label the graph's nodes."""

    def __init__(
        self,
        preprocess: nn.Module,
        backbone: nn.Module,
        proposals: Proposals,
        pooling: nn.Module,
        box_head: nn.Module,
        detections: Detections | PluginInputs,
        pooled_levels: list[str],
    ) -> None:
        super().__init__()
        self.preprocess, self.backbone, self.proposals = preprocess, backbone, proposals
        self.pooling, self.box_head, self.detections = pooling, box_head, detections
        self.pooled_levels = pooled_levels

    def forward(self, images: Tensor, image_sizes: Tensor | None = None) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """The outputs, and what each stage handed to the next, in the order of `handover_names`."""
        batch, bounds = self.preprocess(images, image_sizes)
        features = as_levels(self.backbone(batch))
        proposals, live, settled = self.proposals(list(features.values()), batch, bounds)
        pooled = self.pooling([features[name] for name in self.pooled_levels], proposals)
        logits, deltas = self.box_head(pooled)
        outputs = self.detections(logits, deltas, proposals, live, bounds, settled)
        return outputs, [batch, *features.values(), proposals, live, pooled, logits, deltas]

    @property
    def handover_names(self) -> list[str]:
        return [
            "preprocess/batch",
            *(f"backbone/level_{level}" for level in range(self.proposals.levels)),
            *("proposals/boxes", "proposals/live", "pooling/pooled", "box_head/logits", "box_head/deltas"),
        ]

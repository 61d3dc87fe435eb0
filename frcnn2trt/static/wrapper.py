"""The whole static model: tensors in, named tensors out."""

from torch import Tensor, nn

from frcnn2trt.spec import stages

from .detections import Scorer
from .proposals import Proposals


def as_levels(features: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    """A backbone with no FPN returns one tensor, which torchvision calls "0"."""
    return {"0": features} if isinstance(features, Tensor) else features


class StaticFasterRCNN(nn.Module):
    """Rejected boxes are masked, never removed. The children's names label the graph's nodes."""

    def __init__(
        self,
        *,
        preprocess: nn.Module,
        backbone: nn.Module,
        proposals: Proposals,
        pooling: nn.Module,
        box_head: nn.Module,
        detections: Scorer,
        level_names: list[str],
        pooled_levels: list[str],
        output_names: list[str],
    ) -> None:
        super().__init__()
        self.preprocess, self.backbone, self.proposals = preprocess, backbone, proposals
        self.pooling, self.box_head, self.detections = pooling, box_head, detections
        self.pooled_levels, self.output_names = pooled_levels, output_names
        self.level_tensors = {name: stages.level_name(index) for index, name in enumerate(level_names)}
        inner = [stages.PROPOSALS, stages.LIVE, stages.POOLED, stages.LOGITS, stages.DELTAS]
        self.handover_names = [stages.BATCH, *self.level_tensors.values(), *inner]

    def forward(self, images: Tensor, image_sizes: Tensor | None = None) -> dict[str, Tensor]:
        """The outputs, then what each stage handed to the next."""
        batch, bounds = self.preprocess(images, image_sizes)
        features = as_levels(self.backbone(batch))
        proposals = self.proposals(list(features.values()), batch, bounds)
        pooled = self.pooling([features[name] for name in self.pooled_levels], proposals.boxes)
        predictions = self.box_head(pooled)
        results = self.detections(predictions, proposals, bounds)

        results |= {tensor: features[name] for name, tensor in self.level_tensors.items()}
        results |= {stages.BATCH: batch, stages.PROPOSALS: proposals.boxes, stages.LIVE: proposals.live}
        results |= {stages.POOLED: pooled, stages.LOGITS: predictions.logits, stages.DELTAS: predictions.deltas}
        return {name: results[name] for name in [*self.output_names, *self.handover_names]}

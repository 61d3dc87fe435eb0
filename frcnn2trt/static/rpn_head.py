"""The RPN's head, giving one map for each level: A objectness logits, then 4A box deltas."""

import torch
from torch import Tensor, nn
from torchvision.models.detection.rpn import RPNHead

from .layers import borrow, has_hooks


class JoinedHead(nn.Module):
    def __init__(self, head: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.head = borrow(head, dtype)
        # torchvision's two last convolutions each read the hidden map, where one can.
        self.joined = _as_one(self.head) if type(self.head) is RPNHead and not has_hooks(self.head) else None

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        if self.joined is None:
            return join(*self.head(features))
        return [self.joined(self.head.get_submodule("conv")(level)) for level in features]


def join(objectness: list[Tensor], deltas: list[Tensor]) -> list[Tensor]:
    return [torch.cat(pair, dim=1) for pair in zip(objectness, deltas, strict=True)]


def _as_one(head: RPNHead) -> nn.Conv2d | None:
    parts = (head.cls_logits, head.bbox_pred)
    plain = repr(nn.Conv2d(1, 1, 1, device="meta")).partition("kernel_size")[2]
    if any(type(each) is not nn.Conv2d or has_hooks(each) or not repr(each).endswith(plain) for each in parts):
        return None
    joined = nn.Conv2d(parts[0].in_channels, sum(each.out_channels for each in parts), 1, device="meta")
    joined.weight = nn.Parameter(torch.cat([each.weight for each in parts]), requires_grad=False)
    joined.bias = nn.Parameter(torch.cat([each.bias for each in parts]), requires_grad=False)
    return joined

"""Noticing a backbone whose own code branches on the picture's size. A graph holds only the branch that was traced."""

import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from frcnn2trt.exporter.fingerprint import Fingerprint
from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.sizes import Size

_STEP = 32


def traced_size(contract: Contract) -> Size:
    return contract.resize.padded(contract.resize.fixed_size or (512, 640))


def smallest_traced_side(backbone: nn.Module, contract: Contract) -> int | None:
    """The side below which it takes other steps, as Swin does once a map fits one window. None if it never does."""
    dtype = next(backbone.parameters()).dtype

    def steps(size: Size) -> list[str] | None:
        calls = Fingerprint(backbone)
        try:
            with FakeTensorMode(allow_non_fake_inputs=True), calls:
                backbone(torch.empty(1, contract.channels, *size, dtype=dtype))
        except Exception:  # the user's layers can raise anything on so small a picture
            return None
        return calls.names

    if contract.input.size or contract.resize.fixed_size:
        return None
    traced, sides = steps(traced_size(contract)), range(_STEP, min(traced_size(contract)) + 1, _STEP)
    side = next((side for side in sides if steps(contract.resize.padded((side, side))) == traced), sides[-1])
    return side if side > _STEP else None

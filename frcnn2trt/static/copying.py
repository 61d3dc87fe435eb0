"""Private copies of a user's layers, so that nothing done here changes their model."""

import copy
from typing import TypeVar

from torch import Tensor, nn
from torch.nn.utils import prune

Module = TypeVar("Module", bound=nn.Module)


def private_copy(module: Module) -> Module:
    """In FP32 on the CPU, in eval mode, with any pruning made permanent."""
    # Pruning keeps each layer's weight as a computed tensor, which deepcopy refuses.
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    module = copy.deepcopy(module, computed)
    for layer in module.modules():
        for hook in list(layer._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(layer, hook._tensor_name)
    return module.cpu().float().eval().requires_grad_(False)

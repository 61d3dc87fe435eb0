"""A hash of what layers compute, whichever code, file or variable made them do so."""

import hashlib
from typing import Any

from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class Fingerprint(TorchFunctionMode):
    """While active, it takes in each torch call: its name, its plain arguments, and its tensors' shapes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.digest, self.names = hashlib.sha256(), list[str]()
        self._weights = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}  # hashed elsewhere

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        described = [self._describe(each) for each in tree_leaves((args, kwargs))]
        self.names.append(getattr(func, "__name__", ""))
        self.digest.update(repr((self.names[-1], described)).encode())
        return func(*args, **(kwargs or {}))

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value if isinstance(value, int | float | str | slice) else type(value).__name__
        if isinstance(value, FakeTensor) or id(value) in self._weights:
            return tuple(value.shape)
        with unset_fake_temporarily():
            return value.tolist()

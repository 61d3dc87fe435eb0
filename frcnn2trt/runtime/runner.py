"""What runs a graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np

Outputs = dict[str, np.ndarray]


class Runner:
    """Named inputs in, named arrays out. Inputs are NumPy arrays, or also DeviceArrays if `on_gpu`."""

    kind: str
    title: str
    on_gpu = False

    def __call__(self, feed: Mapping[str, Any]) -> Outputs:
        raise NotImplementedError

    def close(self) -> None:
        """Give back what it holds. It cannot run afterwards."""

"""What a detector gives for one image."""

from collections.abc import Mapping
from typing import Any


class ImageResult(dict[str, Any]):
    """An image's detections, under torchvision's keys.

    Attributes:
        exact: False if one of the graph's budgets ran out on this image, so that boxes may be missing. None if the
            graph does not say. It is no key, because every value of the dict has a row for each detection.
    """

    def __init__(self, found: Mapping[str, Any], exact: bool | None = None) -> None:
        super().__init__(found)
        self.exact = exact

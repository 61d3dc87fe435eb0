"""From 0..1 CHW images to a graph's inputs, and from its outputs to detections in each image's own pixels."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from typing import TypedDict, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from frcnn2trt.contract import Contract

Item = TypeVar("Item")


class Detections(TypedDict):
    boxes: Tensor  # float32 [N,4]: x1, y1, x2, y2
    labels: Tensor  # int64 [N]
    scores: Tensor  # float32 [N], descending


def batches(items: Iterable[Item], sizes: Sequence[int]) -> Iterator[list[Item]]:
    """Consecutive lists whose lengths cycle through `sizes`."""
    remaining = iter(items)
    for size in cycle(sizes):
        if not (batch := list(islice(remaining, size))):
            return
        yield batch


def size_of(image: Tensor) -> tuple[int, int]:
    return image.shape[-2], image.shape[-1]


def fit_to_graph(image: Tensor, contract: Contract) -> Tensor:
    """The frame that a fixed-size graph will see: stretched to its size, and rounded if it takes bytes."""
    image = resized(image, contract.input.size or size_of(image))
    return (image * 255).round() / 255 if contract.input.dtype == "uint8" else image


def graph_size(image: Tensor, contract: Contract) -> tuple[int, int]:
    """The size whose pixels the graph's boxes are in."""
    return contract.input.size or contract.resize.resized(size_of(image))


def padded_size(images: Sequence[Tensor], contract: Contract) -> tuple[int, int]:
    if contract.input.size:
        return contract.input.size
    heights, widths = zip(*(graph_size(image, contract) for image in images), strict=True)
    return contract.resize.padded((max(heights), max(widths)))


def make_feed(images: Sequence[Tensor], contract: Contract, padded: tuple[int, int] | None = None) -> dict[str, Tensor]:
    """One batch. A list that is too short is filled with copies of its last image."""
    frames = contract.input
    fitted = [resized(image.float(), graph_size(image, contract)) for image in images]
    fitted += fitted[-1:] * (frames.batch.min - len(fitted))
    if frames.size is None:
        height, width = padded or padded_size(images, contract)
        sizes = [size_of(image) for image in fitted]
        full = [
            functional.pad(image, (0, width - w, 0, height - h)) for image, (h, w) in zip(fitted, sizes, strict=True)
        ]
        return {"images": torch.stack(full), "image_sizes": torch.tensor(sizes, dtype=torch.int32)}
    batch = torch.stack(fitted)
    if frames.color == "bgr":
        batch = batch[:, [2, 1, 0, 3][: contract.channels]]
    if frames.dtype == "uint8":
        batch = (batch * 255).round().clamp(0, 255).byte()
    return {"images": batch.permute(0, 2, 3, 1).contiguous() if frames.layout == "nhwc" else batch}


def read_outputs(outputs: dict[str, Tensor], images: Sequence[Tensor], contract: Contract) -> list[Detections]:
    results = []
    for index, image in enumerate(images):
        count = int(outputs["num_dets"][index, 0])
        boxes = rescale(outputs["det_boxes"][index, :count], graph_size(image, contract), size_of(image))
        labels, scores = outputs["det_classes"][index, :count].long(), outputs["det_scores"][index, :count].clone()
        results.append(
            Detections(boxes=boxes.to(image.device), labels=labels.to(image.device), scores=scores.to(image.device))
        )
    return results


def rescale(boxes: Tensor, source: tuple[int, int], target: tuple[int, int]) -> Tensor:
    return boxes * (torch.tensor(target[::-1] * 2) / torch.tensor(source[::-1] * 2))


def resized(image: Tensor, size: tuple[int, int]) -> Tensor:
    if size_of(image) == size:
        return image
    return functional.interpolate(image[None], size, mode="bilinear", align_corners=False)[0]

"""Finding the first stage of a graph that departs from torchvision.

From the proposals on, torchvision's stage is given the graph's own inputs to it, so earlier errors do not carry over.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx
import torch
from torch import Tensor
from torchvision.ops import box_iou

from frcnn2trt.graph.assemble import StaticModel
from frcnn2trt.runtime.feed import Detections, make_feed, read_outputs, rescale, size_of
from frcnn2trt.runtime.onnx_runner import OnnxRunner
from frcnn2trt.static.wrapper import as_levels
from frcnn2trt.verify.matching import TOLERANCES, pair_up
from frcnn2trt.verify.reference import Reference

# A tensor's relative error, the overlap at which two proposals are the same, and the share that may differ.
_LIMITS = {"fp32": (1e-4, 0.999, 0.02), "fp16": (1e-2, 0.9, 0.1), "int8": (0.2, 0.6, 0.3)}


@dataclass(frozen=True)
class Diagnosis:
    stage: str | None
    message: str


def diagnose(model: onnx.ModelProto, static: StaticModel, reference: Reference, images: Sequence[Tensor]) -> Diagnosis:
    names = static.wrapper.handover_names
    if not set(names) <= {name for node in model.graph.node for name in node.output}:
        return Diagnosis(None, "The stage cannot be named, because this graph lacks the inner tensors of an export.")
    with torch.no_grad():
        for stage, what, error, limit in _departures(model, static, reference, images):
            if not error <= limit:
                advice = " Calibrate on images like these." if static.contract.precision == "int8" else ""
                message = f"{what} {error:.2g}, against a limit of {limit:g}.{advice}"
                return Diagnosis(stage, f"The first stage that departs from torchvision is {stage}: {message}")
    cause = (
        "scores are nearly tied, as with untrained weights"
        if static.contract.precision == "fp32"
        else "small errors add up"
    )
    return Diagnosis(None, f"No single stage departs from torchvision. Most likely {cause}.")


def _departures(
    model: onnx.ModelProto, static: StaticModel, reference: Reference, images: Sequence[Tensor]
) -> Iterator[tuple[str, str, float, float]]:
    contract, torchvision, heads = static.contract, reference.model, reference.model.roi_heads
    tensor_limit, overlap, share_limit = _LIMITS[contract.precision]
    names, count = static.wrapper.handover_names, len(images)
    outputs = OnnxRunner(model, also=names)(make_feed(images, contract))
    batch, *levels, boxes, live = (outputs[name][:count].float() for name in names[:-3])
    trace = reference(images)
    relative, share = "its relative error is", "the share that differs is"

    yield "preprocess", relative, _error([batch], [trace.images.tensors]), min(tensor_limit, _LIMITS["fp16"][0])
    expected = as_levels(trace.features)
    yield "features", relative, _error(levels, list(expected.values())), tensor_limit

    features = dict(zip(expected, levels, strict=True))
    proposals = [each[alive > 0] for each, alive in zip(boxes, live, strict=True)]
    theirs, _ = torchvision.rpn(trace.images, features)
    yield (
        "proposals",
        share,
        max(_share_apart(*pair, overlap) for pair in zip(proposals, theirs, strict=True)),
        share_limit,
    )

    rows = live.flatten() > 0
    pooled, logits, deltas = (outputs[name][: len(rows)][rows].float() for name in names[-3:])
    pooled, sizes = pooled.permute(0, 3, 1, 2), trace.images.image_sizes
    yield "pooling", relative, _error([pooled], [heads.box_roi_pool(features, proposals, sizes)]), tensor_limit
    yield "head", relative, _error([logits, deltas], heads.box_predictor(heads.box_head(pooled))), tensor_limit

    apart, total = 0, 0
    final = zip(*heads.postprocess_detections(logits, deltas, proposals, sizes), strict=True)
    for ours, (found, scores, labels), size, image in zip(
        read_outputs(outputs, images, contract), final, sizes, images, strict=True
    ):
        wanted = Detections(boxes=rescale(found, size, size_of(image)), scores=scores, labels=labels)
        most = max(len(scores), len(ours["scores"]))
        apart, total = apart + most - int(pair_up(wanted, ours, TOLERANCES["fp32"]).within.sum()), total + most
    yield "detections", share, apart / max(total, 1), TOLERANCES["fp32"].unmatched_share


def _error(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """The worst relative error, by Euclidean norm. It is infinite if shapes differ or values are not finite."""
    errors = [
        float(((a - b).norm() / b.norm().clamp(min=1e-12)).nan_to_num(math.inf)) if a.shape == b.shape else math.inf
        for a, b in zip(ours, theirs, strict=True)
    ]
    return max(errors)


def _share_apart(ours: Tensor, theirs: Tensor, overlap: float) -> float:
    same = box_iou(ours, theirs) >= overlap
    alone = int((~same.any(dim=0)).sum() + (~same.any(dim=1)).sum())
    return alone / max(len(ours) + len(theirs), 1)

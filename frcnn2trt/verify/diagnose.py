"""Naming the first stage of a graph that departs from torchvision."""

import onnx
import torch

from frcnn2trt.data.images import Picture
from frcnn2trt.runtime.feed import make_feed
from frcnn2trt.runtime.onnx_runner import OnnxRunner
from frcnn2trt.verify.failures import Failure
from frcnn2trt.verify.half_rounding import with_half_rounding
from frcnn2trt.verify.report import Diagnosis
from frcnn2trt.verify.sides import Sides
from frcnn2trt.verify.stage_errors import StageProbe


def diagnose(model: onnx.ModelProto, sides: Sides, pictures: list[Picture], failures: list[Failure]) -> Diagnosis:
    """`sides` must be closed, which frees the memory that this needs."""
    static, precision = sides.static, sides.static.contract.precision
    names = static.wrapper.handover_names
    if not set(names) <= {name for node in model.graph.node for name in node.output}:
        return Diagnosis(None, "The stage cannot be named, because this graph lacks the inner tensors of an export.")
    batch, runner = (
        sides.run_batch(pictures),
        OnnxRunner(with_half_rounding(model) if precision == "fp16" else model, names),
    )
    probe = StageProbe(static, sides.reference, batch, runner(make_feed(batch.frames, static.contract)))
    with torch.no_grad():
        for measure in (probe.preprocess, probe.features, probe.proposals, probe.pooling, probe.head, probe.detections):
            if (result := measure()).departs:
                rounded = precision == "int8" and result.stage not in ("preprocess", "detections")
                advice = " Calibrate on images like these." if rounded else ""
                return Diagnosis(result.stage, f"The first stage that departs from torchvision is {result}{advice}")
    for kind in static.contract.kinds[1:]:
        if any(each.kind == kind.name for each in failures):
            message = f"The first stage that departs from torchvision is {kind.name}: all before it agree."
            return Diagnosis(kind.name, message)
    cause = "scores are nearly tied, as with untrained weights" if precision == "fp32" else "small errors add up"
    return Diagnosis(None, f"No single stage departs from torchvision. Most likely {cause}.")

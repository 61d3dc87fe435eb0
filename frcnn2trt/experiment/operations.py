"""The arithmetic in a graph: the multiplications and additions of its convolutions and matrix products."""

import copy
import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
import onnx

from frcnn2trt.artefact.onnx_file import graph_inputs
from frcnn2trt.rules.analysis import attribute
from frcnn2trt.runtime.onnx_runner import OnnxRunner
from frcnn2trt.spec.contract import Shape
from frcnn2trt.spec.stages import stage_of

NETWORK_OPS = ("Conv", "ConvTranspose", "Gemm")  # suppression's products are MatMuls


def operations(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> Counter[str]:
    """By stage, at these input shapes. The graph is run once, because shape inference cannot follow its sizes."""
    nodes = [node for node in model.graph.node if node.op_type in (*NETWORK_OPS, "MatMul")]
    probes = {name: f"{name}/shape" for node in nodes for name in (*node.input[:2], node.output[0])}
    probed = copy.deepcopy(model)
    probed.graph.node.extend(onnx.helper.make_node("Shape", [name], [probe]) for name, probe in probes.items())
    feed = {each.name: np.ones(shapes[each.name], each.dtype) for each in graph_inputs(model)}
    found, counts = OnnxRunner(probed, list(probes.values()))(feed), Counter[str]()
    for node in nodes:
        data, weights, result = (found[probes[name]].tolist() for name in (*node.input[:2], node.output[0]))
        if node.op_type in ("Conv", "ConvTranspose"):
            products = math.prod(result if node.op_type == "Conv" else data) * math.prod(weights[1:])
        else:
            products = math.prod(result) * data[0 if attribute(node, "transA") else -1]
        counts[str(stage_of(node.name))] += 2 * products
    return counts

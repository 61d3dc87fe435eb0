"""How much of each INT8 activation falls outside the range that calibration gave it."""

import copy
import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from frcnn2trt.runtime.runner import Outputs


class ClippingMeter:
    """`model` is the graph with `probes` added: sums of squares of each activation, and of its excess."""

    def __init__(self, model: onnx.ModelProto) -> None:
        constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._scales = {
            node.input[0]: numpy_helper.to_array(constants[node.input[1]])
            for node in model.graph.node
            if node.op_type == "QuantizeLinear" and node.input[0] not in constants and node.input[1] in constants
        }
        self.model = copy.deepcopy(model) if self._scales else model
        self._sums = {f"{name}/{part}": 0.0 for name in self._scales for part in ("lost", "whole")}
        self.probes = list(self._sums)
        for name, scale in self._scales.items():
            limit = scale * np.float32(127)  # NumPy 1 widens a scalar that meets a Python number
            self.model.graph.initializer.append(numpy_helper.from_array(limit, f"{name}/limit"))
            self.model.graph.node.extend(
                [
                    helper.make_node("Abs", [name], [f"{name}/size"]),
                    helper.make_node("Sub", [f"{name}/size", f"{name}/limit"], [f"{name}/gap"]),
                    helper.make_node("Relu", [f"{name}/gap"], [f"{name}/excess"]),
                    helper.make_node("ReduceSumSquare", [f"{name}/excess"], [f"{name}/lost"], keepdims=0),
                    helper.make_node("ReduceSumSquare", [name], [f"{name}/whole"], keepdims=0),
                ]
            )

    def add(self, outputs: Outputs) -> None:
        for probe in self._sums.keys() & outputs.keys():
            self._sums[probe] += float(outputs[probe])

    def worst(self) -> tuple[str, float] | None:
        """The activation that loses most, and its clipped share by Euclidean norm."""
        shares = {name: self._sums[f"{name}/lost"] / (self._sums[f"{name}/whole"] or 1) for name in self._scales}
        return max(((name, math.sqrt(share)) for name, share in shares.items()), key=lambda item: item[1], default=None)

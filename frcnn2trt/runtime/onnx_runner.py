"""A graph on ONNX Runtime's CPU provider."""

import copy
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor

from frcnn2trt.errors import StageError, describe
from frcnn2trt.graph.plugin import PLUGIN_OP, cut_plugin
from frcnn2trt.runtime.plugin_emulation import efficient_nms


def open_session(graph: bytes, profile_to: Path | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors reach us as exceptions
    options.add_session_config_entry("session.force_spinning_stop", "1")  # leave the cores free between runs
    # Run Q/DQ as written. The fused x86 kernels saturate on CPUs without VNNI, which TensorRT's do not.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # With it, the second run allocates a whole new arena beside the first.
    options.enable_mem_pattern = False
    if profile_to:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its exceptions share no base class
        raise StageError(f"ONNX Runtime cannot load the graph: {describe(error)}") from error


class OnnxRunner:
    """`also` names inner tensors to return beside the outputs."""

    kind = "onnx"
    title = f"ONNX Runtime {onnxruntime.__version__} on the CPU"

    def __init__(self, model: onnx.ModelProto, also: Sequence[str] = (), profile_to: Path | None = None) -> None:
        if also or any(node.op_type == PLUGIN_OP for node in model.graph.node):
            model = copy.deepcopy(model)
        self.plugin = cut_plugin(model)
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, also))
        self.session = open_session(model.SerializeToString(), profile_to)
        self._names = [output.name for output in model.graph.output]

    def __call__(self, feed: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            arrays = self.session.run(self._names, {name: tensor.cpu().numpy() for name, tensor in feed.items()})
        except Exception as error:
            raise StageError(f"ONNX Runtime failed to run the graph: {describe(error)}") from error
        outputs = {name: torch.from_numpy(array) for name, array in zip(self._names, arrays, strict=True)}
        if self.plugin is None:
            return outputs
        return outputs | efficient_nms(outputs[self._names[0]], outputs[self._names[1]], self.plugin)

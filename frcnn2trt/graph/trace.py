"""From the static wrapper to a raw ONNX graph."""

import ast
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.core import aten_div_mode
from torch import Tensor

from frcnn2trt.contract import Contract
from frcnn2trt.errors import StageError, describe
from frcnn2trt.graph.assemble import StaticModel
from frcnn2trt.graph.plugin import PLUGIN_INPUTS
from frcnn2trt.graph.stages import STAGES, stage_of

EXPORTER_OPSET = 18  # the lowest that torch's exporter writes natively


def trace(static: StaticModel) -> onnx.ModelProto:
    """The graph's outputs are followed by each stage's result, which keeps those tensors' names through onnxsim."""
    contract = static.contract
    dynamic = tuple(
        {index: axis for index, axis in enumerate(tensor.shape) if isinstance(axis, str)} for tensor in contract.inputs
    )
    try:
        program = torch.onnx.export(
            static.wrapper,
            _example_inputs(contract),
            dynamo=True,
            optimize=False,  # onnxsim does this, far faster
            opset_version=EXPORTER_OPSET,
            input_names=[tensor.name for tensor in contract.inputs],
            dynamic_shapes=dynamic if any(dynamic) else None,
            custom_translation_table={torch.ops.aten.div.Tensor_mode: _divide},
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise StageError(
            f"PyTorch could not export the model: {describe(error)}. A custom backbone or head must use operators "
            "that ONNX has, and must not branch on its input's values. --verbose shows where."
        ) from error
    assert program is not None
    graph = program.model.graph
    _name_by_stage(graph)
    _name_outputs(graph, static)
    _replace_cast_like(graph)
    _pool_in_one_kernel(graph)
    # The exporter's notes hold stack traces, with the paths of this machine.
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    for value in [*graph.inputs, *graph.initializers.values(), *(out for node in graph for out in node.outputs)]:
        value.metadata_props.clear()
    model: onnx.ModelProto = program.model_proto
    for value_info, axes in zip(model.graph.input, dynamic, strict=True):
        if frozen := [
            name for index, name in axes.items() if not value_info.type.tensor_type.shape.dim[index].dim_param
        ]:
            raise StageError(f"The model's own code fixes its {frozen[0]}. Use one input.batch and a fixed input.size.")
    return model


def _example_inputs(contract: Contract) -> tuple[Tensor, ...]:
    """Only their shapes are read. A dynamic axis must not be 1 here, or torch.export would freeze it."""
    height, width = contract.resize.padded((512, 640))
    axes = {"batch": 2, "height": height, "width": width}
    return tuple(
        torch.empty(
            [axes[axis] if isinstance(axis, str) else axis for axis in tensor.shape], dtype=getattr(torch, tensor.dtype)
        )
        for tensor in contract.inputs
    )


def _divide(self: Any, other: Any, rounding_mode: str | None = None) -> Any:
    """The exporter takes integers through FP32, which is wrong past 2^24. ONNX's own Div truncates."""
    if rounding_mode == "trunc" and self.dtype.is_integer():
        return opset18.Div(self, other)
    return aten_div_mode(self, other, rounding_mode)


def _name_by_stage(graph: ir.Graph) -> None:
    stage = STAGES[0]
    for number, node in enumerate(graph):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        stage = next((scope for scope in scopes[:-1] if scope in STAGES), stage)
        node.name = f"{stage}/{node.op_type}_{number}"
        for index, output in enumerate(node.outputs):
            output.name = f"{node.name}:{index}"


def _name_outputs(graph: ir.Graph, static: StaticModel) -> None:
    contract = static.contract
    wanted = list(PLUGIN_INPUTS) if contract.graph.nms == "efficientnms" else [each.name for each in contract.outputs]
    handovers = static.wrapper.handover_names
    outputs = [*graph.outputs[: len(wanted)], *graph.outputs[-len(handovers) :]]
    graph.outputs[:] = outputs
    for value, name in zip(outputs, [*wanted, *handovers], strict=True):
        value.name = name


def _replace_cast_like(graph: ir.Graph) -> None:
    """onnxsim folds a Cast of a constant, but not a CastLike."""
    for node in graph:
        if node.op_type == "CastLike" and (like := node.inputs[1]) is not None and like.dtype is not None:
            node.op_type = "Cast"
            node.attributes["to"] = ir.AttrInt64("to", like.dtype)
            node.resize_inputs(1)


def _pool_in_one_kernel(graph: ir.Graph) -> None:
    """The exporter widens an FP16 sum, and TensorRT then stores the pooled features twice. Ours cannot overflow."""
    for node in graph:
        if node.op_type == "ReduceSum" and stage_of(node.name or "") == "pooling":
            (cast, *_), (total,) = node.predecessors(), node.outputs
            if cast.op_type == "Cast" and (terms := cast.inputs[0]) is not None and terms.dtype == ir.DataType.FLOAT16:
                node.replace_input_with(0, terms)
                total.dtype = terms.dtype

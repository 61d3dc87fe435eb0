"""From the static wrapper to a raw ONNX graph."""

import ast
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.core import aten_div_mode
from torch import Tensor

from frcnn2trt.base.errors import StageError, describe
from frcnn2trt.exporter.assemble import StaticModel
from frcnn2trt.exporter.fingerprint import traced_size
from frcnn2trt.exporter.forms import Forms
from frcnn2trt.exporter.refusals import refuse_foreign_operators
from frcnn2trt.exporter.rewrites import lower_einsum_letters, replace_cast_like, replace_sequences
from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.stages import STAGES

EXPORTER_OPSET = 18  # the lowest that torch's exporter writes natively
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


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
            custom_translation_table={
                torch.ops.aten.div.Tensor_mode: _divide,
                torch.ops.frcnn2trt.run_rounds.default: _rounds,
            },
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise StageError(
            f"PyTorch could not export the model: {describe(error)}. A custom backbone or head must use operators "
            "that ONNX has, and must not branch on its input's values. --verbose shows where."
        ) from error
    assert program is not None
    assert program.exported_program is not None
    graph = program.model.graph
    replace_sequences(graph)
    refuse_foreign_operators(graph, _SCOPES_KEY)
    _name_by_stage(graph)
    results = program.exported_program.call_spec.out_spec.context  # the keys of the wrapper's dict
    for value, name in zip(graph.outputs, results, strict=True):
        value.name = name
    replace_cast_like(graph)
    lower_einsum_letters(graph)
    for form in Forms(static.form.graph).both:
        form.rewrite_traced(graph)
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
    height, width = traced_size(contract)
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


def _rounds(start: Any, matrix: Any, rounds: int) -> tuple[Any, Any]:
    """The rounds of matrix NMS, unrolled. It gives the last two, which differ where a box is still undecided."""
    before = after = start
    for _ in range(rounds):
        before, after = after, opset18.Relu(opset18.Sub(start, opset18.MatMul(after, matrix)))
    return opset18.Identity(before), after


def _name_by_stage(graph: ir.Graph) -> None:
    """A node that the exporter added on its own goes with the one before it."""
    stage = STAGES[0]
    seen = set()
    for number, node in enumerate(graph):
        scopes = ast.literal_eval(node.metadata_props.get(_SCOPES_KEY, "[]"))
        stage = next((scope for scope in scopes[:-1] if scope in STAGES), stage)
        seen.add(stage)
        node.name = f"{stage}/{node.op_type}_{number}"
        for index, output in enumerate(node.outputs):
            output.name = f"{node.name}:{index}"
    if not seen >= {"backbone", "proposals", "pooling", "box_head", "detections"}:
        raise StageError(
            f"torch {torch.__version__}'s exporter does not say which module each node came from, and INT8, profiles "
            "and verification need that. Use another version of torch."
        )

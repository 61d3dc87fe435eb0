"""Reading ONNX files, and the contract that ours carry."""

from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper
from pydantic import ValidationError

from frcnn2trt import __version__
from frcnn2trt.contract import METADATA_KEY, Contract, TensorSpec
from frcnn2trt.errors import InputError, describe
from frcnn2trt.files import read_bytes


def read_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(read_bytes(path, "ONNX file"))
        onnx.load_external_data_for_model(model, str(path.parent))
    except DecodeError as error:
        raise InputError(f"{path} is truncated or is not an ONNX file. Export or copy it again.") from error
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"Cannot read the weights stored beside {path}: {describe(error)}. Copy them too.") from error
    if not model.graph.node:
        raise InputError(f"{path} holds no graph. Export or copy it again.")
    return model


def read_contract(model: onnx.ModelProto) -> Contract | None:
    stored = next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)
    try:
        return None if stored is None else Contract.model_validate_json(stored)
    except ValidationError as error:
        raise InputError("The ONNX file's metadata is damaged or from a newer frcnn2trt. Export it again.") from error


def write_contract(model: onnx.ModelProto, contract: Contract) -> None:
    """Declare exactly the contract's outputs, and store the contract."""
    del model.graph.output[:]
    for tensor in contract.outputs:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
        model.graph.output.append(helper.make_tensor_value_info(tensor.name, element, tensor.shape))
    helper.set_model_props(model, {METADATA_KEY: contract.model_dump_json()})
    model.producer_name, model.producer_version = "frcnn2trt", __version__


def graph_inputs(model: onnx.ModelProto) -> list[TensorSpec]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [tensor_spec(value) for value in model.graph.input if value.name not in weights]


def graph_outputs(model: onnx.ModelProto) -> list[TensorSpec]:
    return [tensor_spec(value) for value in model.graph.output]


def tensor_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    dtype = str(helper.tensor_dtype_to_np_dtype(tensor.elem_type)) if tensor.elem_type else "unknown"
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    ]
    return TensorSpec(value.name, dtype, tuple(shape))

"""Constant folding and clean-up with onnxsim, and the step down to the opset that TensorRT 8.6 reads."""

import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

from frcnn2trt.base.errors import StageError, describe
from frcnn2trt.base.files import explaining_write_errors
from frcnn2trt.base.processes import how_it_ended
from frcnn2trt.rules.checks import OPSET

_IR_VERSION = 8  # the one that came with opset 17
_SCRIPT = Path(__file__).with_name("simplify_process.py")


def simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    with explaining_write_errors(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.onnx")
        onnx.save(model, path)
        done = subprocess.run([sys.executable, _SCRIPT, path], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise StageError(f"The simplifier, onnxsim, {how_it_ended(done.returncode, done.stderr)}")
        return _lower_opset(onnx.load(path))


def _lower_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Done after folding, because axes that opset 17 wants as attributes must be constants by then."""
    try:
        lowered = onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise StageError(f"A layer of the model has no form in ONNX opset {OPSET}: {describe(error)}") from error
    lowered.ir_version = _IR_VERSION
    return lowered

"""Constant folding and clean-up with onnxsim, and the step down to the opset that TensorRT 8.6 reads."""

import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

from frcnn2trt.errors import StageError, describe
from frcnn2trt.files import explaining_write_errors

OPSET = 17
_IR_VERSION = 8  # the one that came with opset 17
_SCRIPT = Path(__file__).with_name("simplify_process.py")


def simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    with explaining_write_errors(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.onnx")
        onnx.save(model, path)
        done = subprocess.run([sys.executable, _SCRIPT, path], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise StageError(f"The simplifier, onnxsim, {_how_it_ended(done)}")
        return _lower_opset(onnx.load(path))


def _how_it_ended(done: subprocess.CompletedProcess[str]) -> str:
    if done.returncode < 0:
        name = signal.Signals(-done.returncode).name
        return f"crashed with {name}. Check that memory has not run out, or try another version of onnxsim."
    reason = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
    return f"failed: {reason}. Check the free space in {tempfile.gettempdir()}, or try another version of onnxsim."


def _lower_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Done after folding, because axes that opset 17 wants as attributes must be constants by then."""
    try:
        lowered = onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise StageError(f"A layer of the model has no form in ONNX opset {OPSET}: {describe(error)}") from error
    lowered.ir_version = _IR_VERSION
    return lowered

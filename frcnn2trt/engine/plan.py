"""What TensorRT-RTX makes of a graph after fusing it. Its builder tells this without a GPU."""

import re
from dataclasses import dataclass

import onnx

from frcnn2trt.base.errors import StageError
from frcnn2trt.base.progress import Progress
from frcnn2trt.engine.backend import open_backend
from frcnn2trt.engine.build import build_engine
from frcnn2trt.engine.profile import profile_for
from frcnn2trt.spec.config import EngineConfig

_NOT_KERNELS = {"signal", "wait", "shape_call"}


@dataclass(frozen=True)
class Plan:
    builder: str
    kernels: int
    activation_megabytes: float  # at the profile's largest shapes


def plan_of(model: onnx.ModelProto, progress: Progress) -> Plan:
    backend = open_backend("rtx")
    log = build_engine(model, profile_for(model, None), EngineConfig(), backend, progress, detailed=True).plan_log
    layers, memory = re.findall(r"LayerType: (\w+)", log), re.search(r"Total Activation Memory: (\d+)", log)
    if not layers or not memory:
        raise StageError(f"{backend} does not log its plan")
    return Plan(str(backend), sum(layer not in _NOT_KERNELS for layer in layers), int(memory[1]) / 1e6)

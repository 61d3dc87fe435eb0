"""Classic TensorRT or TensorRT-RTX: which are usable here, and what each can build."""

import importlib
from dataclasses import dataclass
from typing import Any

from frcnn2trt.config import EngineConfig, GraphConfig, GraphForm
from frcnn2trt.errors import InputError, StageError, describe

MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
TITLES = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}
_INSTALL = {"tensorrt": "pip install tensorrt", "rtx": "pip install tensorrt-rtx"}


@dataclass(frozen=True)
class Backend:
    name: str
    trt: Any  # the imported module; both products have the same API

    @property
    def is_rtx(self) -> bool:
        return self.name == "rtx"

    @property
    def version(self) -> str:
        return str(self.trt.__version__)

    def __str__(self) -> str:
        return f"{TITLES[self.name]} {self.version}"

    def loads_on(self, targets: list[str]) -> str:
        if not self.is_rtx:
            return f"{self} (trtexec, Triton, DeepStream), on the kind of GPU that built it: {gpu_name()}"
        gpus = ", ".join(targets) or "SM 8.0, 8.6, 8.9, 12.0 and later"
        return f"the TensorRT-RTX runtime only (not trtexec, Triton or DeepStream), on {gpus}"


def gpu_name() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability()
    return f"{torch.cuda.get_device_name()} (SM {major}.{minor})"


def open_backend(name: str) -> Backend:
    """Raises StageError, with the fix, if it cannot build here."""
    try:
        backend = Backend(name, importlib.import_module(MODULES[name]))
    except (ImportError, OSError) as error:
        raise StageError(f"{TITLES[name]} cannot be imported ({describe(error)}). Run: {_INSTALL[name]}") from error
    if not backend.is_rtx and gpu_name() is None:
        raise StageError(f"{backend} builds only on a GPU, and PyTorch sees none. engine.backend: rtx needs no GPU.")
    return backend


def choose_backend(name: str) -> Backend:
    reasons = []
    for candidate in MODULES if name == "auto" else [name]:
        try:
            return open_backend(candidate)
        except StageError as error:
            reasons.append(str(error))
    raise StageError("\n".join(["No engine can be built here. `frcnn2trt export` works without TensorRT.", *reasons]))


def refuse_unbuildable(backend: Backend, engine: EngineConfig, form: GraphForm | None) -> None:
    """`form` is None for a graph that is not ours."""
    graph, precision = (form.graph, form.precision) if form else (GraphConfig(), None)
    if not backend.is_rtx:
        if engine.targets:
            raise InputError(f"engine.targets is for TensorRT-RTX, but {backend} would build. Set engine.backend: rtx.")
        if precision in ("fp16", "int8") and not hasattr(backend.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"):
            raise InputError(
                f"{backend} cannot keep box arithmetic in FP32 in a {precision} engine. Use fp32, or TensorRT 10."
            )
        return
    for switch, used in (
        ("roi_align: native", graph.roi_align == "native"),
        ("nms: efficientnms", graph.nms != "matrix"),
    ):
        if used:
            raise InputError(
                f"graph.{switch} needs a plugin of classic TensorRT, and {backend} would build here. Remove it, "
                "or run `frcnn2trt export` here and `frcnn2trt build-engine` on a GPU with classic TensorRT."
            )
    if "current" in engine.targets and gpu_name() is None:
        raise InputError("engine.targets: current needs a GPU, and there is none here. Name the target, such as sm86.")
    if "sm75" in engine.targets and precision == "fp32":
        raise InputError("TensorRT-RTX has no FP32 matrix products on sm75. Use precision: fp16, or classic TensorRT.")

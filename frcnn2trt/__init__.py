"""Turn a torchvision Faster R-CNN into a TensorRT engine: no plugins, and torchvision's own detections."""

import importlib
from typing import TYPE_CHECKING, Any

from frcnn2trt.errors import Frcnn2TrtError, InputError, StageError, UnsupportedModelError

if TYPE_CHECKING:
    from frcnn2trt.api import (
        Converted,
        Detector,
        Report,
        build_engine,
        convert,
        export,
        export_config,
        load,
        load_config,
        verify_config,
        verify_model,
    )

__version__ = "0.1.0"
__all__ = [
    "Converted",
    "Detector",
    "Frcnn2TrtError",
    "InputError",
    "Report",
    "StageError",
    "UnsupportedModelError",
    "build_engine",
    "convert",
    "export",
    "export_config",
    "load",
    "load_config",
    "verify_config",
    "verify_model",
]


def __getattr__(name: str) -> Any:
    """The API loads torch, so it waits until it is asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("frcnn2trt.api"), name)

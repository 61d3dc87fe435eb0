"""What this machine has: hardware, library versions and usable backends."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

from frcnn2trt.engine.backend import MODULES, TITLES, gpu_name, open_backend
from frcnn2trt.errors import StageError

_LIBRARIES = ("frcnn2trt", "torch", "torchvision", "onnx", "onnxscript", "onnxsim", "onnxruntime")


def library_versions() -> dict[str, str]:
    """Read from the installed metadata, so that a library which cannot be imported is still listed."""
    installed = {(each.name or "").lower(): each.version for each in reversed(list(metadata.distributions()))}
    return {name: installed.get(name) or installed.get(f"{name}-gpu", "not installed") for name in _LIBRARIES}


def hardware() -> dict[str, str]:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.is_file() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "cpu": f"{named[1] if named else platform.processor() or platform.machine()}, {cores} cores",
        "gpu": gpu_name() or "none",
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
    }


def backend_states() -> dict[str, tuple[bool, str]]:
    """For each backend: whether it can build here, and its version or what to do."""
    states = {}
    for name in MODULES:
        try:
            states[TITLES[name]] = (True, open_backend(name).version)
        except StageError as error:
            states[TITLES[name]] = (False, str(error))
    return states

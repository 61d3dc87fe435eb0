"""What TensorRT calls back while it works: its logger and its progress monitor."""

import functools
import logging
import threading
from typing import Any

from frcnn2trt.engine.backend import Backend
from frcnn2trt.progress import Stage

_log = logging.getLogger("frcnn2trt.tensorrt")


@functools.cache
def logger_of(backend: Backend) -> Any:
    """One for the whole process, because TensorRT keeps the first logger that it is given."""
    trt = backend.trt

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.plan: list[str] = []  # the builder's account of its kernels and memory
            self._kept: list[tuple[bool, str]] = []

        def log(self, severity: Any, message: str) -> None:
            if message.startswith(("Layers:", "Total Activation Memory")):
                self.plan.append(message)
            if int(severity) <= int(trt.ILogger.Severity.INFO):
                _log.info("%s: %s", backend, message)
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                self._kept.append((severity != trt.ILogger.Severity.WARNING, message.strip()))

        def take(self) -> tuple[list[str], list[str]]:
            """The errors and the warnings since the last call."""
            kept, self._kept = dict.fromkeys(self._kept), []
            return [text for error, text in kept if error], [text for error, text in kept if not error]

    logger = Logger()
    if not backend.is_rtx:
        trt.init_libnvinfer_plugins(logger, "")
    return logger


def monitor_for(backend: Backend, stage: Stage, cancelled: threading.Event) -> Any:
    trt = backend.trt

    class Monitor(trt.IProgressMonitor):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._steps: dict[str, int] = {}

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self._steps[name] = steps
            stage.update(name, 0, steps)

        def step_complete(self, name: str, step: int) -> bool:
            stage.update(name, step + 1, self._steps.get(name))
            return not cancelled.is_set()

        def phase_finish(self, name: str) -> None:
            self._steps.pop(name, None)

    return Monitor()

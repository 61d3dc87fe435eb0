"""What TensorRT calls back while it works: its logger, its progress monitor and its profiler."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple


class Messages(NamedTuple):
    errors: list[str]
    warnings: list[str]


@functools.cache
def logger_of(trt: Any) -> Any:
    """One for the whole process, because TensorRT keeps the first logger that it is given."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.on_message: Callable[[str, bool], None] | None = None  # the text, and whether it is only detail
            self._kept = Messages([], [])

        def log(self, severity: Any, message: str) -> None:
            levels = trt.ILogger.Severity
            if self.on_message:
                self.on_message(message, severity == levels.VERBOSE)
            if int(severity) <= int(levels.WARNING):
                kept = self._kept.warnings if severity == levels.WARNING else self._kept.errors
                if message.strip() not in kept:
                    kept.append(message.strip())

        def take(self) -> Messages:
            """The errors and warnings since the last call."""
            kept = self._kept
            self._kept = Messages([], [])
            return kept

    return Logger()


def monitor_for(trt: Any, update: Callable[[str, int, int | None], None]) -> Any:
    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._steps: dict[str, int] = {}

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self._steps[name] = steps
            update(name, 0, steps)

        def step_complete(self, name: str, step: int) -> bool:
            update(name, step + 1, self._steps.get(name))
            return True

        def phase_finish(self, name: str) -> None:
            self._steps.pop(name, None)

    return Monitor()


def profiler_for(trt: Any, milliseconds: dict[str, list[float]]) -> Any:
    """It adds each run's time for each layer to `milliseconds`."""

    class Profiler(trt.IProfiler):
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)

        def report_layer_time(self, layer_name: str, ms: float) -> None:
            milliseconds.setdefault(layer_name, []).append(ms)

    return Profiler()

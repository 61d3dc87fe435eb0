"""Choosing what runs a converted model: its engine where that loads, and ONNX Runtime otherwise."""

from frcnn2trt.artefact.folder import Source
from frcnn2trt.artefact.verdict import verdict_of
from frcnn2trt.base.errors import InputError, StageError
from frcnn2trt.base.progress import Progress
from frcnn2trt.engine import cuda
from frcnn2trt.engine.backend import import_backend
from frcnn2trt.engine.installs import mismatch
from frcnn2trt.engine.targets import rtx_misses
from frcnn2trt.runtime.detector import Detector
from frcnn2trt.runtime.engine_runner import EngineRunner
from frcnn2trt.runtime.onnx_runner import OnnxRunner


class NoEngineError(StageError):
    def __init__(self, reason: str) -> None:
        self.reason = reason.rstrip(".")  # worded to follow "because"
        super().__init__(f"The engine cannot run, because {self.reason}.")


def open_engine(source: Source, specialise_at_once: bool = False, cuda_graphs: bool = True) -> EngineRunner:
    if source.folder is None or source.artefacts is None:
        raise NoEngineError("only an ONNX file was given")
    record = source.artefacts.manifest.engine
    plan = source.artefacts.engine
    if record is None or plan is None:
        raise NoEngineError(f"{source.folder.path} has no engine")
    try:
        gpu = cuda.current_gpu()
        problem = (record.backend == "rtx" and rtx_misses(gpu, record.settings["targets"])) or mismatch(record.backend)
        if not problem:
            backend = import_backend(record.backend)
            return EngineRunner(plan, backend, source.folder.runtime_cache_path, specialise_at_once, cuda_graphs)
    except StageError as error:
        problem = str(error)
    raise NoEngineError(problem)


def open_detector(source: Source, runtime: str, color: str, progress: Progress) -> Detector:
    if runtime not in ("auto", "engine", "onnx"):
        raise InputError(f"runtime must be auto, engine or onnx, not {runtime!r}.")
    if color not in ("rgb", "bgr"):
        raise InputError(f"color must be rgb or bgr, not {color!r}.")
    contract = source.contract
    verdict = verdict_of(source)
    verified_scale = verdict.smallest_scale if verdict else None
    why_no_engine = "ONNX Runtime was asked for"
    if runtime != "onnx":
        try:
            return Detector(open_engine(source), contract, None, progress, color, verified_scale)
        except NoEngineError as error:
            if runtime == "engine":
                raise
            why_no_engine = error.reason
    return Detector(OnnxRunner(source.model), contract, why_no_engine, progress, color, verified_scale)

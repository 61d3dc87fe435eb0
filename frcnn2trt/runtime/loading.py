"""Choosing what runs a converted model: its engine where that loads, and ONNX Runtime otherwise."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from frcnn2trt.contract import Contract
from frcnn2trt.engine.backend import gpu_name, open_backend
from frcnn2trt.errors import InputError, StageError
from frcnn2trt.folder import Artefacts, Folder
from frcnn2trt.graph.onnx_file import read_contract, read_onnx
from frcnn2trt.runtime.engine_runner import EngineRunner


@dataclass(frozen=True)
class Source:
    """A graph, and the folder that it came from, if any."""

    model: onnx.ModelProto
    folder: Folder | None = None
    artefacts: Artefacts | None = None

    @staticmethod
    def of(folder: Folder, artefacts: Artefacts) -> "Source":
        return Source(onnx.load_model_from_string(artefacts.graph), folder, artefacts)

    @staticmethod
    def at(path: Path) -> "Source":
        if path.suffix.lower() == ".onnx" and not path.is_dir():
            return Source(read_onnx(path))
        if not path.is_dir():
            raise InputError(f"{path} is not a folder. Give the one that `frcnn2trt convert` wrote, or an .onnx file.")
        return Source.of(Folder(path), Folder(path).read())

    @property
    def contract(self) -> Contract:
        if contract := read_contract(self.model):
            return contract
        raise InputError("This graph was not exported by frcnn2trt, so its inputs and outputs are unknown.")

    def open_engine(self) -> EngineRunner | str:
        """The engine, or why it cannot run."""
        if self.folder is None or self.artefacts is None:
            return "only an ONNX file was given"
        record, plan = self.artefacts.manifest.engine, self.artefacts.engine
        if record is None or plan is None:
            return f"{self.folder.path} has no engine"
        if gpu_name() is None:
            return "there is no GPU here that PyTorch can use"
        try:
            return EngineRunner(plan, open_backend(record.backend), self.folder.runtime_cache_path)
        except StageError as error:
            return str(error).rstrip(".")

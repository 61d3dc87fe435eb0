"""A converted model as it was given: an output folder, or an ONNX file alone."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx

from frcnn2trt.artefact.folder import Artefacts, Folder
from frcnn2trt.artefact.onnx_file import read_contract, read_onnx
from frcnn2trt.base.errors import InputError
from frcnn2trt.spec.contract import Contract


@dataclass(frozen=True)
class Source:
    model: onnx.ModelProto
    folder: Folder | None = None
    artefacts: Artefacts | None = None

    @staticmethod
    def of(folder: Folder, artefacts: Artefacts) -> "Source":
        return Source(onnx.load_model_from_string(artefacts.graph), folder, artefacts)

    @staticmethod
    def at(path: Path) -> "Source":
        if is_onnx_file(path):
            return Source(read_onnx(path))
        if not path.is_dir():
            raise InputError(f"{path} is not a folder. Give the one that `frcnn2trt convert` wrote, or an .onnx file.")
        return Source.of(Folder(path), Folder(path).read())

    @cached_property
    def contract(self) -> Contract:
        if contract := read_contract(self.model):
            return contract
        raise InputError("This graph was not exported by frcnn2trt, so its inputs and outputs are unknown.")


def is_onnx_file(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()

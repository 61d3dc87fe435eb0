"""A model repository for NVIDIA Triton."""

import re
from pathlib import Path
from typing import Literal

from frcnn2trt.artefact.folder import Artefacts, Folder
from frcnn2trt.artefact.plugin import has_plugin
from frcnn2trt.artefact.source import Source
from frcnn2trt.base.errors import InputError
from frcnn2trt.base.files import prepare_folder, write_files
from frcnn2trt.base.progress import Progress
from frcnn2trt.base.templates import render
from frcnn2trt.spec.contract import Contract, TensorSpec
from frcnn2trt.spec.sizes import Sizes

Form = Literal["engine", "onnx"]

_TYPES = {"float32": "TYPE_FP32", "int32": "TYPE_INT32", "uint8": "TYPE_UINT8"}
_FILE_NAMES = {"engine": "model.plan", "onnx": "model.onnx"}
_OFFER_ONNX = "Pass --format onnx to serve the ONNX file with Triton's TensorRT accelerator"


def package(folder: Folder, repository: Path, name: str, form: Form, replace: bool, progress: Progress) -> list[Path]:
    """Returns the files written. Other versions of the model in the repository are kept."""
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name):
        raise InputError(f"{name!r} will not do as a Triton model's name. Pass --name with letters, digits, _ . and -.")
    artefacts = folder.read(need_engine_intact=form == "engine")
    contract = Source.of(folder, artefacts).contract
    model = _plan(artefacts, folder) if form == "engine" else artefacts.graph
    if form == "onnx" and has_plugin(Source.of(folder, artefacts).model):
        raise InputError(
            "Triton's ONNX form is not offered with graph.nms: efficientnms. Serve the engine, or remove it."
        )
    home = repository / name
    if home.exists() and not replace:
        raise InputError(f"{home} exists. Pass --force to replace its version 1, or choose another --name.")
    sizes = ((artefacts.manifest.config or {}).get("engine") or {}).get("size")
    labels = "".join(f"{' '.join(each.splitlines())}\n" for each in contract.classes)
    contents = {
        home / "1" / _FILE_NAMES[form]: model,
        home / "labels.txt": labels.encode(),
        home / "config.pbtxt": render_config(contract, name, form, sizes and Sizes(**sizes)).encode(),
    }
    prepare_folder(repository)
    write_files(contents)
    if not _batches(contract):
        progress.notice(
            f"The batch is {contract.input.batch}, so dynamic batching is off. "
            "For it, export with input.batch: {min: 1, opt: 4, max: 8} or the like."
        )
    if form == "onnx" and contract.precision != "fp32":
        progress.notice(
            "The accelerator's precision_mode is FP32, because FP16 would lower the box arithmetic too. "
            f"For the full speed of {contract.precision}, serve an engine built by classic TensorRT."
        )
    return list(contents)


def render_config(contract: Contract, name: str, form: Form, sizes: Sizes | None = None) -> str:
    batches = _batches(contract)

    def dims(tensor: TensorSpec) -> list[int]:
        return [-1 if isinstance(axis, str) else axis for axis in tensor.shape[1 if batches else 0 :]]

    profile = contract.profile(sizes)
    shapes = {
        end: ",".join(f"{tensor}:{'x'.join(map(str, each[index]))}" for tensor, each in profile.items())
        for index, end in enumerate(("min", "opt", "max"))
    }
    return render(
        "serve/config.pbtxt.j2",
        name=name,
        form=form,
        contract=contract,
        max_batch_size=contract.input.batch.max if batches else 0,
        dims=dims,
        types=_TYPES,
        shapes=shapes if shapes["min"] != shapes["max"] else {},
    )


def _batches(contract: Contract) -> bool:
    """Triton may form a batch of any size from 1 up, so the graph has to take them all."""
    return contract.input.batch.min == 1 and not contract.input.batch.fixed


def _plan(artefacts: Artefacts, folder: Folder) -> bytes:
    record = artefacts.manifest.engine
    if record is None or artefacts.engine is None:
        raise InputError(f"{folder.path} has no engine. {_OFFER_ONNX}, or run `frcnn2trt build-engine` first.")
    if record.backend == "rtx":
        raise InputError(
            f"This engine was built by TensorRT-RTX, and Triton cannot load those. {_OFFER_ONNX}, "
            "or build again with engine.backend: tensorrt on the kind of GPU that will serve it."
        )
    return artefacts.engine

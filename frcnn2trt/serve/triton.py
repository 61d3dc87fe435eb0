"""Writing a model repository for NVIDIA Triton."""

import json
import re
from pathlib import Path

from frcnn2trt.artefact.folder import Artefacts, Folder, Source
from frcnn2trt.artefact.plugin import has_plugin
from frcnn2trt.base.errors import InputError
from frcnn2trt.base.files import prepare_folder, write_files
from frcnn2trt.base.progress import Progress
from frcnn2trt.base.templates import render
from frcnn2trt.engine.profile import stored_profile
from frcnn2trt.serve.backends import CONVERTED, SETTINGS
from frcnn2trt.serve.shipping import labels_file, open_for_shipping
from frcnn2trt.serve.triton_config import TritonFormat, ensemble_around, graph_model, render_config, triton_batches
from frcnn2trt.spec.contract import Contract, Profile

_OTHER_FORMATS = (
    "Pass --format python to serve this folder as it is, or --format onnx for Triton's TensorRT accelerator"
)


def write_repository(
    folder: Folder,
    repository: Path,
    name: str,
    form: TritonFormat,
    *,
    encoded: bool,
    replace: bool,
    ignore_verdict: bool,
    progress: Progress,
) -> list[Path]:
    """Returns the files written. Other versions of the model in the repository are kept."""
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name):
        raise InputError(f"{name!r} will not do as a Triton model's name. Pass --name with letters, digits, _ . and -.")
    artefacts = open_for_shipping(folder, form != "onnx", ignore_verdict, progress)
    source = Source.of(folder, artefacts)
    contract, profile = source.contract, stored_profile(source.contract, artefacts.manifest)
    files = {f"{name}/1/{path}": data for path, data in _model_files(form, source, artefacts, folder).items()}
    files[f"{name}/labels.txt"] = labels_file(contract.classes)
    files[f"{name}/config.pbtxt"] = render_config(graph_model(name, contract, form, profile), contract)
    if encoded:
        files |= _ensemble_files(name, contract, profile)
    if encoded or form == "python":
        engine = artefacts.manifest.engine if form == "python" else None
        files[f"{name}/requirements.txt"] = render("serve/requirements.txt.j2", engine=engine)
    for home in dict.fromkeys(repository / path.partition("/")[0] for path in files):
        if home.exists() and not replace:
            raise InputError(f"{home} exists. Pass --force to replace its version 1, or choose another --name.")
    prepare_folder(repository)
    write_files({repository / path: data if isinstance(data, bytes) else data.encode() for path, data in files.items()})
    _warn_of_slowness(contract, form, progress)
    return [repository / path for path in files]


def _model_files(form: TritonFormat, source: Source, artefacts: Artefacts, folder: Folder) -> dict[str, bytes | str]:
    if form == "onnx" and has_plugin(source.model):
        raise InputError(
            "Triton's ONNX form is not offered with graph.nms: efficientnms. Serve the engine, or remove it."
        )
    if form == "onnx":
        return {"model.onnx": artefacts.graph}
    if form == "python":
        stored = {
            "model.onnx": artefacts.graph,
            "model.engine": artefacts.engine,
            "model.json": artefacts.manifest.to_bytes(),
        }
        return {"model.py": _entry("Graph")} | {f"{CONVERTED}/{name}": data for name, data in stored.items() if data}
    record = artefacts.manifest.engine
    if record is None or artefacts.engine is None:
        raise InputError(f"{folder.path} has no engine. {_OTHER_FORMATS}, or run `frcnn2trt build-engine` first.")
    if record.backend == "rtx":
        raise InputError(
            f"This engine was built by TensorRT-RTX, and Triton cannot load those itself. {_OTHER_FORMATS}, "
            "or build again with engine.backend: tensorrt on the kind of GPU that will serve it."
        )
    return {"model.plan": artefacts.engine}


def _ensemble_files(name: str, contract: Contract, profile: Profile) -> dict[str, bytes | str]:
    ensemble = ensemble_around(name, contract)
    settings = json.dumps({"contract": contract.model_dump(mode="json"), "range": profile["images"]})
    files: dict[str, bytes | str] = {f"{model.name}/config.pbtxt": render_config(model, contract) for model in ensemble}
    for model, backend in ((ensemble.decode, "Decode"), (ensemble.restore, "Restore")):
        files |= {f"{model.name}/1/model.py": _entry(backend), f"{model.name}/1/{SETTINGS}": settings}
    return files | {
        f"{ensemble.whole.name}/1/README": "Triton wants a folder for an ensemble's version, with nothing to load.\n",
        f"{ensemble.whole.name}/client.py": render(
            "serve/client.py.j2", name=ensemble.whole.name, classes=ascii(contract.classes)
        ),
    }


def _entry(backend: str) -> str:
    return f"from frcnn2trt.serve.backends import {backend}\n\n\nclass TritonPythonModel({backend}):\n    pass\n"


def _warn_of_slowness(contract: Contract, form: TritonFormat, progress: Progress) -> None:
    if not triton_batches(contract):
        progress.notice(
            f"The batch is {contract.input.batch}, so dynamic batching is off. "
            "For it, export with input.batch: {min: 1, opt: 4, max: 8} or the like."
        )
    if form == "onnx" and contract.precision != "fp32":
        progress.notice(
            "The accelerator's precision_mode is FP32, because FP16 would lower the box arithmetic too. "
            f"For the full speed of {contract.precision}, serve an engine."
        )

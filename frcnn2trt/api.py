"""The Python API. The commands are thin layers over it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from frcnn2trt import pipeline
from frcnn2trt.config import DEFAULT_MAP_DROP, Batch, Config, EngineConfig, Precision, Section, Target
from frcnn2trt.config_file import default_folder, load_config, validate, with_values
from frcnn2trt.engine.backend import choose_backend, refuse_unbuildable
from frcnn2trt.errors import InputError, StageError
from frcnn2trt.files import prepare_file, write_files
from frcnn2trt.folder import Folder, Manifest
from frcnn2trt.graph.assemble import assemble
from frcnn2trt.graph.export import export_graph
from frcnn2trt.graph.onnx_file import read_contract, read_onnx
from frcnn2trt.model.support import supported_model
from frcnn2trt.progress import QUIET, Progress
from frcnn2trt.runtime.detector import Detector, checked_images
from frcnn2trt.runtime.feed import size_of
from frcnn2trt.runtime.loading import Source
from frcnn2trt.runtime.onnx_runner import OnnxRunner
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.report import Report
from frcnn2trt.verify.run import verify_source

PathLike = str | Path


@dataclass(frozen=True)
class Converted:
    """An output folder, its model.json, and the verification if one ran."""

    folder: Path
    manifest: Manifest
    report: Report | None = None


def export(
    model: nn.Module,
    images: Sequence[Tensor] | Tensor,
    path: PathLike,
    *,
    size: tuple[int, int] | Literal["any"] | None = None,
    batch: int | Mapping[str, int] | None = None,
    precision: Precision = "fp32",
    classes: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: Progress = QUIET,
) -> Path:
    """Write a model in memory as one ONNX file that TensorRT builds. The model is left unchanged.

    Only the shapes of `images` are read. If they differ the graph takes any size; otherwise it takes theirs.
    The batch ranges from 1 to their number. `settings` holds other config keys, such as {"input.dtype": "uint8"}.
    """
    sizes = [size_of(image) for image in checked_images(images)]
    if not sizes and size is None:
        raise InputError("Give at least one example image, or size=(height, width), or size='any'.")
    count = max(len(sizes), 1)
    frames = {
        "size": size or (sizes[0] if len(set(sizes)) == 1 else "any"),
        "batch": {"min": 1, "opt": count, "max": count} if batch is None else batch,
    }
    data = with_values({"input": frames, "precision": precision}, settings or {})
    target, path = validate(Target, data, "export()"), Path(path)
    prepare_file(path)
    static = assemble(supported_model(model), target, classes)
    checked_images(images, static.contract.channels)
    write_files({path: export_graph(static, target, progress).SerializeToString()})
    return path


def export_config(config: PathLike | Config, out: PathLike | None = None, *, progress: Progress = QUIET) -> Converted:
    """`frcnn2trt export`"""
    config, folder = _resolve(config, out)
    return Converted(folder.path, pipeline.produce(config, folder, None, progress)[1].manifest)


def build_engine(
    source: PathLike | Config,
    out: PathLike | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    progress: Progress = QUIET,
) -> Converted:
    """`frcnn2trt build-engine`, from an exported config or an .onnx file.

    For a file, `settings` holds `engine.*` keys, and `input.batch` if frcnn2trt did not export it.
    """
    if not isinstance(source, Config) and Path(source).suffix.lower() == ".onnx":
        return _build_from_file(Path(source), out, settings or {}, progress)
    if settings:
        raise InputError("`settings` is for an .onnx file. For a config, use load_config(path, overrides).")
    config, folder = _resolve(source, out)
    backend = pipeline.backend_for(config)
    with folder.writing():
        old = pipeline.current_artefacts(pipeline.prepare(config, progress), folder, need_engine_intact=False)
        new = pipeline.engine_stage(old, config.engine, backend, progress)
        new.manifest.config = config.model_dump(mode="json")
        folder.publish(new, old)
    return Converted(folder.path, new.manifest)


def convert(
    config: PathLike | Config,
    out: PathLike | None = None,
    *,
    images: PathLike | None = None,
    progress: Progress = QUIET,
) -> Converted:
    """`frcnn2trt convert`. A failed verification raises nothing: read `.report.passed`."""
    config, folder = _resolve(config, out)
    evidence = Evidence.gather(images)
    prepared, artefacts = pipeline.produce(config, folder, pipeline.backend_for(config), progress)
    report = verify_source(prepared.built.model, prepared.static, Source.of(folder, artefacts), evidence, progress)
    return Converted(folder.path, artefacts.manifest, report)


def verify_config(
    config: PathLike | Config,
    out: PathLike | None = None,
    *,
    images: PathLike | None = None,
    onnx: PathLike | None = None,
    annotations: PathLike | None = None,
    max_map_drop: float = DEFAULT_MAP_DROP,
    require_engine: bool = False,
    progress: Progress = QUIET,
) -> Report:
    """`frcnn2trt verify`. A failed verification raises nothing: read `.passed`."""
    config, folder = _resolve(config, out if onnx is None else ".")
    evidence = Evidence.gather(images, annotations, max_map_drop, require_engine)
    source = None if onnx is None else Source(read_onnx(Path(onnx)))
    prepared = pipeline.prepare(config, progress)
    source = source or Source.of(folder, pipeline.current_artefacts(prepared, folder))
    return verify_source(prepared.built.model, prepared.static, source, evidence, progress)


def verify_model(
    model: nn.Module,
    converted: PathLike,
    images: PathLike | Sequence[Tensor] | None = None,
    *,
    annotations: PathLike | None = None,
    max_map_drop: float = DEFAULT_MAP_DROP,
    require_engine: bool = False,
    progress: Progress = QUIET,
) -> Report:
    """Compare an output folder or an .onnx file with a model in memory, which is left unchanged."""
    evidence = Evidence.gather(images, annotations, max_map_drop, require_engine)
    source, reference = Source.at(Path(converted)), supported_model(model)
    static = assemble(reference, source.contract, source.contract.classes)
    return verify_source(reference, static, source, evidence, progress)


def load(
    converted: PathLike, runtime: Literal["auto", "engine", "onnx"] = "auto", *, progress: Progress = QUIET
) -> Detector:
    """A detector from an output folder or an .onnx file. Its `runtime` says what runs it."""
    if runtime not in ("auto", "engine", "onnx"):
        raise InputError(f"runtime must be auto, engine or onnx, not {runtime!r}.")
    source = Source.at(Path(converted))
    contract = source.contract
    engine = "ONNX Runtime was asked for" if runtime == "onnx" else source.open_engine()
    if not isinstance(engine, str):
        return Detector(engine, contract, None, progress)
    if runtime == "engine":
        raise StageError(f"The engine cannot run, because {engine}.")
    return Detector(OnnxRunner(source.model), contract, engine, progress)


class _FileInput(Section):
    batch: Batch | None = None


class _FileSettings(Section):
    engine: EngineConfig = EngineConfig()
    input: _FileInput = _FileInput()


def _build_from_file(path: Path, out: PathLike | None, settings: Mapping[str, Any], progress: Progress) -> Converted:
    chosen = validate(_FileSettings, with_values({}, settings), f"Settings for {path}")
    model = read_onnx(path)
    backend = choose_backend(chosen.engine.backend)
    contract = read_contract(model)
    refuse_unbuildable(backend, chosen.engine, contract)
    beside = Folder(path.parent)
    folder = beside if out is None and path == beside.graph_path else Folder(out or default_folder(path))
    with folder.writing():
        old, new = folder.read_if_intact(), pipeline.artefacts_of(model, model.SerializeToString())
        new = old if old and old.graph == new.graph else new
        new = pipeline.engine_stage(new, chosen.engine, backend, progress, chosen.input.batch)
        folder.publish(new, old)
    return Converted(folder.path, new.manifest)


def _resolve(config: PathLike | Config, out: PathLike | None) -> tuple[Config, Folder]:
    if not isinstance(config, Config):
        return load_config(config), Folder(out or default_folder(Path(config)))
    if out is None:
        raise InputError("A Config in memory has no name to make a folder from. Pass `out`.")
    return config, Folder(out)

"""The stages in order. A stage whose inputs have not changed is skipped, and says so."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from frcnn2trt.config import Batch, Config, EngineConfig
from frcnn2trt.engine import build as engine_builder
from frcnn2trt.engine.backend import Backend, choose_backend, refuse_unbuildable
from frcnn2trt.engine.profile import profile_for
from frcnn2trt.errors import first_few
from frcnn2trt.files import sha256
from frcnn2trt.folder import Artefacts, EngineRecord, Folder, GraphRecord, Manifest, StaleError, tensor_records
from frcnn2trt.graph.assemble import StaticModel, assemble
from frcnn2trt.graph.export import export_graph
from frcnn2trt.graph.onnx_file import graph_inputs, graph_outputs, read_contract
from frcnn2trt.machine import library_versions
from frcnn2trt.model.build import BuiltModel, build_model
from frcnn2trt.model.identity import WEIGHTS, graph_sources
from frcnn2trt.progress import Progress


@dataclass(frozen=True)
class Prepared:
    """A config's model, ready to be exported or to serve as the reference."""

    config: Config
    built: BuiltModel
    static: StaticModel
    sources: dict[str, Any]


def prepare(config: Config, progress: Progress) -> Prepared:
    with progress.stage("Build model") as stage:
        built = build_model(config.model)
        static = assemble(built.model, config, built.classes)
        sources = graph_sources(config, built)
        parameters = sum(each.numel() for each in built.model.parameters())
        stage.result = (
            f"{parameters / 1e6:.1f}M parameters, {len(static.contract.classes)} classes, "
            f"weights: {Path(config.model.weights).name}"
        )
    for note in built.notes:
        progress.notice(note)
    return Prepared(config, built, static, sources)


def backend_for(config: Config) -> Backend:
    backend = choose_backend(config.engine.backend)
    refuse_unbuildable(backend, config.engine, config)
    return backend


def produce(config: Config, folder: Folder, backend: Backend | None, progress: Progress) -> tuple[Prepared, Artefacts]:
    """Export, and build too if given a backend. An earlier engine stays until its replacement is ready."""
    with folder.writing():
        old = folder.read_if_intact()
        prepared = prepare(config, progress)
        new = _export_stage(prepared, old, progress)
        if backend is not None:
            if old is None or old.engine is None:  # nothing to protect, and a failed build can then be inspected
                folder.publish(new, old)
                old = new
            new = engine_stage(new, config.engine, backend, progress)
        elif new.engine is None and folder.engine_path.exists():
            progress.notice(f"{folder.engine_path} is removed, because it was not built from this graph.")
        folder.publish(new, old)
    return prepared, new


def current_artefacts(prepared: Prepared, folder: Folder, need_engine_intact: bool = True) -> Artefacts:
    artefacts = folder.read(need_engine_intact)
    stored = artefacts.manifest.graph.sources
    if not stored:
        raise StaleError(f"{folder.path} was not made from a config. Export into it, or pass its file with --onnx.")
    if changed := [name for name, value in stored.items() if prepared.sources.get(name) != value]:
        raise StaleError(
            f"{folder.graph_path} no longer belongs to this config. Changed since the export: {first_few(changed)}. "
            "Export it again, or pass the --set options that it was exported with."
        )
    return artefacts


def engine_stage(
    artefacts: Artefacts, settings: EngineConfig, backend: Backend, progress: Progress, batch: Batch | None = None
) -> Artefacts:
    model = onnx.load_model_from_string(artefacts.graph)
    profile = profile_for(model, settings.size, batch)
    record = EngineRecord(
        sha256="",
        backend=backend.name,
        version=backend.version,
        loads_on=backend.loads_on(list(settings.targets)),
        settings=settings.model_dump(mode="json", exclude={"backend", "timing_cache"})
        | {"profile": {name: [list(shape) for shape in shapes] for name, shapes in profile.items()}},
    )
    if (old := artefacts.manifest.engine) and old.model_copy(update={"sha256": ""}) == record:
        _skip("Build engine", "the graph, settings and backend", progress)
        return artefacts
    engine = engine_builder.build_engine(model, profile, settings, backend, progress)
    record.sha256 = sha256(engine)
    return Artefacts(artefacts.manifest.model_copy(update={"engine": record}), artefacts.graph, engine)


def artefacts_of(model: onnx.ModelProto, graph: bytes, prepared: Prepared | None = None) -> Artefacts:
    contract = read_contract(model)
    manifest = Manifest(
        config=prepared.config.model_dump(mode="json") if prepared else None,
        classes=contract.classes if contract else [],
        inputs=tensor_records(graph_inputs(model)),
        outputs=tensor_records(graph_outputs(model)),
        versions=library_versions(),
        weights_sha256=prepared.sources[WEIGHTS] if prepared else None,
        graph=GraphRecord(sha256=sha256(graph), sources=prepared.sources if prepared else {}),
    )
    return Artefacts(manifest, graph)


def _export_stage(prepared: Prepared, old: Artefacts | None, progress: Progress) -> Artefacts:
    if old and old.manifest.graph.sources == prepared.sources and old.manifest.versions == library_versions():
        _skip("Export", "the model, config and libraries", progress)
        config = prepared.config.model_dump(mode="json")
        return Artefacts(old.manifest.model_copy(update={"config": config}), old.graph, old.engine)
    model = export_graph(prepared.static, prepared.config, progress)
    return artefacts_of(model, model.SerializeToString(), prepared)


def _skip(name: str, inputs: str, progress: Progress) -> None:
    with progress.stage(name) as stage:
        stage.result = f"skipped: {inputs} are unchanged"

"""From a checkpoint to a config, a graph and an engine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from frcnn2trt.api.arguments import PathLike, as_baseline, as_config, is_exported, output_folder
from frcnn2trt.base.errors import InputError
from frcnn2trt.base.files import prepare_file, write_files, write_text
from frcnn2trt.base.libraries import require_full_package
from frcnn2trt.base.progress import QUIET, Progress
from frcnn2trt.base.validation import validate
from frcnn2trt.spec.config import Config, Precision, Target
from frcnn2trt.spec.config_file import default_folder, with_values

if TYPE_CHECKING:
    from torch import nn

    from frcnn2trt.artefact.manifest import Manifest
    from frcnn2trt.report.report import Report


@dataclass(frozen=True)
class Converted:
    """An output folder, its model.json, and the verification if one ran."""

    folder: Path
    manifest: Manifest
    report: Report | None = None


def init(
    checkpoint: PathLike | None,
    out: PathLike,
    *,
    images: PathLike | None = None,
    annotations: PathLike | None = None,
    architecture: str | None = None,
    factory: str | None = None,
    weights_key: str | None = None,
    trust_pickle: bool = False,
    force: bool = False,
    progress: Progress = QUIET,
) -> str:
    """`frcnn2trt init`: writes a config to `out`, and returns its text."""
    out = Path(out)
    if checkpoint is None and architecture is None:
        raise InputError("Give a checkpoint, or --architecture with a stock model such as fasterrcnn_resnet50_fpn.")
    if checkpoint and out.resolve() == Path(checkpoint).resolve():
        raise InputError(f"--out is the checkpoint itself. Name a new file, such as {out.stem}.yaml.")
    if out.exists() and not force:
        raise InputError(f"{out} exists. Pass --force to replace it, or choose another --out.")
    if (annotations and not images) or (checkpoint is None and (images or factory)):
        raise InputError("--annotations needs --images, and --images and --factory need a checkpoint.")
    require_full_package("init")
    from frcnn2trt.autoconfig.estimate import measure_settings
    from frcnn2trt.autoconfig.starter import draft_config, stock_config
    from frcnn2trt.data.annotations import read_annotations
    from frcnn2trt.data.images import find_images
    from frcnn2trt.exporter.overrides import prove_harmless
    from frcnn2trt.model.build import build_model

    if checkpoint is None:
        text = stock_config(str(architecture))
    else:
        files = None if images is None else find_images(Path(images))
        labels = None if annotations is None else read_annotations(Path(annotations))
        prepare_file(out)
        draft = draft_config(Path(checkpoint), out.parent, architecture, factory, weights_key, trust_pickle)
        built = build_model(draft.config(out.parent))
        for note in [*built.notes, *prove_harmless(built.user)]:
            progress.notice(note)
        if files:
            measure_settings(draft, built, files, labels, progress)
        text = draft.text()
    write_text(out, text)
    return text


def export(
    model: nn.Module,
    images: Iterable[Any],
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
    require_full_package("export")
    from frcnn2trt.exporter.assemble import assemble
    from frcnn2trt.exporter.graph import export_graph
    from frcnn2trt.exporter.overrides import prove_harmless
    from frcnn2trt.model.torchvision.describe import describe_model
    from frcnn2trt.model.torchvision.support import examine
    from frcnn2trt.runtime.inputs import checked_images, image_size

    images = list(checked_images(images))
    sizes, count = [image_size(image) for image in images], max(len(images), 1)
    if not sizes and size is None:
        raise InputError("Give at least one example image, or size=(height, width), or size='any'.")
    frames = {
        "size": size or (sizes[0] if len(set(sizes)) == 1 else "any"),
        "batch": {"min": 1, "opt": count, "max": count} if batch is None else batch,
    }
    data = with_values({"input": frames, "precision": precision}, settings or {})
    target, path, user = validate(Target, data, "export()"), Path(path), examine(model)
    prepare_file(path)
    static = assemble(describe_model(user.core), target, classes)
    list(checked_images(images, static.contract.channels))
    for note in prove_harmless(user):
        progress.notice(note)
    write_files({path: export_graph(static, target, progress).SerializeToString()})
    return path


def export_config(
    config: PathLike | Config, out: PathLike | None = None, *, force: bool = False, progress: Progress = QUIET
) -> Converted:
    """`frcnn2trt export`"""
    require_full_package("export")
    settings, path = as_config(config), output_folder(config, out)
    from frcnn2trt.artefact.folder import Folder
    from frcnn2trt.exporter import pipeline

    return Converted(path, pipeline.produce(settings, Folder(path), None, progress, force)[1].manifest)


def build_engine(
    source: PathLike | Config,
    out: PathLike | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    force: bool = False,
    progress: Progress = QUIET,
) -> Converted:
    """`frcnn2trt build-engine`, from an exported config, an output folder or an .onnx file. Only the first needs torch.

    For the others, `settings` holds `engine.*` keys, and `input.batch` if frcnn2trt did not export the file.
    """
    from frcnn2trt.artefact.folder import Folder

    if not isinstance(source, Config) and is_exported(given := Path(source)):
        from frcnn2trt.engine.stage import build_exported

        own = given if given.is_dir() else given.parent if given.name == "model.onnx" else default_folder(given)
        path = Path(out or own)
        return Converted(path, build_exported(given, Folder(path), settings or {}, force, progress))
    if settings:
        raise InputError("`settings` is for a folder or an .onnx file. For a config, use load_config(path, overrides).")
    require_full_package("build-engine with a config, in place of an output folder or an .onnx file,")
    from frcnn2trt.exporter import pipeline

    path = output_folder(source, out)
    return Converted(path, pipeline.rebuild_engine(as_config(source), Folder(path), progress, force).manifest)


def convert(
    config: PathLike | Config,
    out: PathLike | None = None,
    *,
    images: PathLike | None = None,
    baseline: PathLike | Config | None = None,
    force: bool = False,
    progress: Progress = QUIET,
    **checks: Any,
) -> Converted:
    """`frcnn2trt convert`, with the keywords of `verify_config`. A failed verification raises nothing."""
    require_full_package("convert")
    settings = as_config(config)
    path = output_folder(config, out)
    standard = as_baseline(baseline)
    from frcnn2trt.artefact.folder import Folder, Source
    from frcnn2trt.autoconfig.check import verify_prepared
    from frcnn2trt.exporter import pipeline
    from frcnn2trt.proof.evidence import Evidence

    evidence, folder = Evidence.gather(images, **checks), Folder(path)
    prepared, artefacts = pipeline.produce(settings, folder, pipeline.backend_for(settings), progress, force)
    report = verify_prepared(prepared, Source.of(folder, artefacts), evidence, progress, standard)
    return Converted(path, artefacts.manifest, report)

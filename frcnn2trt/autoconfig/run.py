"""`init` for a checkpoint, from end to end: read what is recorded, and find the rest from the evidence."""

from dataclasses import dataclass
from pathlib import Path

from frcnn2trt.autoconfig.draft import Draft
from frcnn2trt.autoconfig.estimate import measure_settings, name_classes
from frcnn2trt.autoconfig.imported import imported_draft
from frcnn2trt.autoconfig.solver.run import solve_settings
from frcnn2trt.autoconfig.starter import draft_config
from frcnn2trt.base.errors import InputError
from frcnn2trt.base.progress import Progress
from frcnn2trt.exporter.assemble import assemble
from frcnn2trt.exporter.overrides import prove_harmless
from frcnn2trt.model.build import build_model
from frcnn2trt.spec.config import GraphForm
from frcnn2trt.verify.evidence import Evidence

_BOXES_ONLY = {"input": {"size": "any"}, "graph": {"leave_out": ["masks", "keypoints"]}}


@dataclass(frozen=True)
class Origin:
    """A checkpoint, and what the user said about it."""

    checkpoint: Path
    architecture: str | None
    factory: str | None
    framework_config: Path | None
    weights_key: str | None
    trust_pickle: bool


def config_text(origin: Origin, out: Path, evidence: Evidence | None, progress: Progress) -> str:
    """`out` is where the config will be saved."""
    folder = out.parent
    draft = _first_draft(origin, folder)
    annotations = evidence.dataset.annotations if evidence and evidence.dataset else None
    if annotations and "framework" not in draft.values:
        name_classes(draft, annotations)
    config = draft.config(folder)
    built = build_model(config)
    if out.resolve() in {path.resolve() for path in built.imported_files}:
        raise InputError(f"--out is {out}, which the model itself is read from. Name a new file.")
    for note in [*built.notes, *prove_harmless(built.user)]:
        progress.notice(note)
    for note in [] if evidence and evidence.expected else draft.notes:
        progress.notice(note)
    if evidence is None or evidence.files is None:
        return draft.text()
    contract = assemble(built.description, GraphForm.model_validate(_BOXES_ONLY), built.classes).contract
    if evidence.expected:
        solve_settings(draft, built, config, contract, evidence, progress)
    elif built.user:
        measure_settings(draft, built, contract, evidence.files, annotations, progress)
    else:
        progress.notice("The framework's config gives every setting, so the images are not needed here.")
    return draft.text()


def _first_draft(origin: Origin, folder: Path) -> Draft:
    is_torchvision = origin.architecture or origin.factory
    if is_torchvision and origin.framework_config:
        raise InputError(
            "--architecture and --factory are for torchvision's models. Leave them out with --framework-config."
        )
    if not is_torchvision:
        imported = imported_draft(
            origin.checkpoint, folder, origin.framework_config, origin.weights_key, origin.trust_pickle
        )
        if imported:
            return imported
    return draft_config(
        origin.checkpoint, folder, origin.architecture, origin.factory, origin.weights_key, origin.trust_pickle
    )

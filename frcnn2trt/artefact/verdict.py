"""verdict.json: the last verification of a folder, tied to the very files that it ran."""

from contextlib import suppress

from pydantic import BaseModel

from frcnn2trt.artefact.folder import Folder
from frcnn2trt.artefact.manifest import Manifest
from frcnn2trt.base.files import write_text
from frcnn2trt.base.ownership import is_replaceable, refusal

_SIGNATURE = rb'\{\s*"graph_sha256"'


class StoredFailure(BaseModel):
    kind: str
    message: str
    artefact: str | None = None


class Verdict(BaseModel):
    graph_sha256: str
    engine_sha256: str | None  # None if no engine ran
    passed: bool
    images: int
    failures: list[StoredFailure]


def write_verdict(folder: Folder, verdict: Verdict) -> None:
    if not is_replaceable(folder.verdict_path, _SIGNATURE):
        raise refusal(folder.verdict_path, "Move it")
    write_text(folder.verdict_path, verdict.model_dump_json(indent=2) + "\n")


def read_verdict(folder: Folder, manifest: Manifest) -> Verdict | None:
    """What it says of the files that are there now. A verdict on others is none."""
    with suppress(OSError, ValueError):
        verdict = Verdict.model_validate_json(folder.verdict_path.read_bytes())
        if verdict.graph_sha256 != manifest.graph.sha256:
            return None
        if manifest.engine and verdict.engine_sha256 == manifest.engine.sha256:
            return verdict
        failures = [each for each in verdict.failures if each.artefact != "engine"]
        if failures or verdict.passed:
            return verdict.model_copy(update={"engine_sha256": None, "failures": failures})
    return None

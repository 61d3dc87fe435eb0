"""verdict.json: what the verifications of a folder have shown, tied to the very files that they ran."""

from contextlib import suppress

from pydantic import BaseModel

from frcnn2trt.artefact.folder import Folder, Source
from frcnn2trt.artefact.manifest import Manifest
from frcnn2trt.base.errors import StageError
from frcnn2trt.base.files import is_replaceable, refusal, write_text
from frcnn2trt.base.progress import Progress

_SIGNATURE = rb'\{\s*"graph_sha256"'


class StoredFailure(BaseModel):
    kind: str
    message: str
    artefact: str | None = None
    # What it takes to clear it: this evidence, on at least so many images. Format 2 did not record them.
    needs: list[str] | None = None
    images: int | None = None


class Verdict(BaseModel):
    graph_sha256: str
    engine_sha256: str | None  # None if no engine ran
    passed: bool
    images: int
    failures: list[StoredFailure]
    evidence: list[str] = ["images"]  # the options that its runs were given, without their dashes
    proof: str | None = None
    slimming: str | None = None  # for a slimmed model, how it compared with its original
    smallest_scale: float | None = None  # the most that the model shrinks any image that it was verified on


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
        failures = [each for each in verdict.failures if not (each.artefact or "").startswith("engine")]
        if failures or verdict.passed:
            return verdict.model_copy(update={"engine_sha256": None, "failures": failures})
    return None


def verdict_of(source: Source) -> Verdict | None:
    return read_verdict(source.folder, source.artefacts.manifest) if source.folder and source.artefacts else None


def refuse_failed(source: Source, ignore_verdict: bool, progress: Progress) -> None:
    """Raises StageError for a folder that failed its verification."""
    verdict = verdict_of(source)
    if verdict and source.folder and not verdict.passed:
        problem = f"{source.folder.path} failed its verification. {verdict.failures[0].message}"
        if not ignore_verdict:
            raise StageError(f"{problem}\nFix that and verify again, or pass --ignore-verdict.")
        progress.notice(problem)

"""What every package checks and holds, whichever server it is for."""

from frcnn2trt.artefact.folder import Artefacts, Folder
from frcnn2trt.artefact.verdict import read_verdict
from frcnn2trt.base.errors import StageError
from frcnn2trt.base.progress import Progress


def open_for_shipping(folder: Folder, with_engine: bool, ignore_verdict: bool, progress: Progress) -> Artefacts:
    """The folder's files. Raises StageError if their recorded verdict is a failure."""
    artefacts = folder.read(need_engine_intact=with_engine)
    artefacts = artefacts if with_engine else artefacts.without_engine()
    verdict = read_verdict(folder, artefacts.manifest)
    if verdict is None:
        progress.notice(f"{folder.path} has not been verified. `frcnn2trt verify` records its verdict there.")
    elif not verdict.passed:
        problem = f"{folder.path} failed its verification. {verdict.failures[0].message}"
        if not ignore_verdict:
            raise StageError(f"{problem}\nFix that and verify again, or pass --ignore-verdict.")
        progress.notice(problem)
    elif artefacts.engine and verdict.engine_sha256 is None:
        progress.notice("The graph has been verified, but this engine has not. Verify on a GPU that loads it.")
    return artefacts


def labels_file(classes: list[str]) -> str:
    """A line for each label."""
    return "".join(f"{' '.join(each.splitlines())}\n" for each in classes)

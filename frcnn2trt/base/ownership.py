"""Replacing only what frcnn2trt wrote. Each kind of file that it writes is known by how it starts."""

import re
from pathlib import Path

from frcnn2trt.base.errors import InputError
from frcnn2trt.base.files import explaining_write_errors, prepare_file

_HEAD_BYTES = 2048


def is_replaceable(path: Path, signature: bytes) -> bool:
    """Whether it is absent, empty, or starts as the pattern `signature` says."""
    if not path.exists():
        return True
    if not path.is_file():
        return False
    with explaining_write_errors(path), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or re.match(signature, head, re.DOTALL) is not None


def refusal(path: Path, fix: str) -> InputError:
    return InputError(f"Cannot write {path}: a file that frcnn2trt did not write for this is there. {fix}.")


def clear_for_writing(path: Path, signature: bytes) -> None:
    """An earlier result goes now, so that it cannot outlive a run that fails."""
    prepare_file(path)
    if not is_replaceable(path, signature):
        raise refusal(path, "Choose another name, or remove it")
    with explaining_write_errors(path):
        path.unlink(missing_ok=True)

"""An output folder: model.onnx, model.engine, and the model.json that vouches for both."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
from pydantic import BaseModel

from frcnn2trt.contract import TensorSpec
from frcnn2trt.errors import InputError, StageError
from frcnn2trt.files import PARTIAL_SUFFIX, explaining_write_errors, prepare_folder, read_bytes, sha256, write_files

FORMAT_VERSION = 1


class StaleError(InputError):
    """A file in the folder is missing, damaged, or not what model.json describes."""


class GraphRecord(BaseModel):
    sha256: str
    sources: dict[str, Any]  # what it was made from; empty if it came as a file


class EngineRecord(BaseModel):
    sha256: str
    backend: str
    version: str
    loads_on: str
    settings: dict[str, Any]


class Tensor(BaseModel):
    name: str
    dtype: str
    shape: list[int | str]


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    config: dict[str, Any] | None = None
    classes: list[str]
    inputs: list[Tensor]
    outputs: list[Tensor]
    versions: dict[str, str]
    weights_sha256: str | None = None
    graph: GraphRecord
    engine: EngineRecord | None = None


def tensor_records(specs: list[TensorSpec]) -> list[Tensor]:
    return [Tensor(name=spec.name, dtype=spec.dtype, shape=list(spec.shape)) for spec in specs]


@dataclass(frozen=True)
class Artefacts:
    """A folder's contents, in memory and known to belong together."""

    manifest: Manifest
    graph: bytes
    engine: bytes | None = None

    def without_engine(self) -> "Artefacts":
        return Artefacts(self.manifest.model_copy(update={"engine": None}), self.graph)


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.graph_path = self.path / "model.onnx"
        self.engine_path = self.path / "model.engine"
        self.manifest_path = self.path / "model.json"
        self.runtime_cache_path = self.path / "model.rtxcache"

    def read(self, need_engine_intact: bool = True) -> Artefacts:
        """The bytes that are hashed are the bytes returned, so a concurrent writer cannot slip others in."""
        manifest = self._read_manifest()
        artefacts = Artefacts(manifest, self._read_checked(self.graph_path, manifest.graph.sha256))
        if manifest.engine and self.engine_path.exists():
            with suppress(*() if need_engine_intact else (StaleError,)):
                return Artefacts(
                    manifest, artefacts.graph, self._read_checked(self.engine_path, manifest.engine.sha256)
                )
        return artefacts.without_engine()

    def read_if_intact(self) -> Artefacts | None:
        try:
            return self.read(need_engine_intact=False)
        except StaleError:
            return None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """One writer at a time. The system frees the lock if that writer dies."""
        prepare_folder(self.path)
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        with explaining_write_errors(self.path):
            try:
                lock.acquire()
            except filelock.Timeout:
                raise StageError(f"Another run is writing to {self.path}. Wait for it, or use another --out.") from None
        try:
            for leftover in self.path.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    def publish(self, new: Artefacts, old: Artefacts | None) -> None:
        """model.json goes last: until then, its hashes refuse any file that has already been replaced."""
        contents = {}
        if old is None or old.manifest.graph.sha256 != new.manifest.graph.sha256:
            contents[self.graph_path] = new.graph
        if new.engine is not None and (old is None or old.manifest.engine != new.manifest.engine):
            contents[self.engine_path] = new.engine
        manifest = json.dumps(new.manifest.model_dump(mode="json"), indent=2) + "\n"
        write_files(contents | {self.manifest_path: manifest.encode()})
        if new.engine is None:
            self.engine_path.unlink(missing_ok=True)
        if contents:
            self.runtime_cache_path.unlink(missing_ok=True)

    def _read_manifest(self) -> Manifest:
        if not self.manifest_path.is_file():
            raise StaleError(f"{self.path} has no model.json. Run `frcnn2trt export` or `convert` into it first.")
        try:
            data = json.loads(read_bytes(self.manifest_path, "manifest"))
            if data["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self.path} was written by a newer frcnn2trt. Upgrade, or use another folder.")
            return Manifest.model_validate(data)
        except (ValueError, KeyError, TypeError) as error:
            raise StaleError(f"{self.manifest_path} is damaged. Run `frcnn2trt convert` again.") from error

    def _read_checked(self, path: Path, expected: str) -> bytes:
        data = read_bytes(path, "file") if path.is_file() else None
        if data is None or sha256(data) != expected:
            state = "is missing" if data is None else "is not the file that model.json describes"
            raise StaleError(f"{path} {state}. Run `frcnn2trt convert` again.")
        return data

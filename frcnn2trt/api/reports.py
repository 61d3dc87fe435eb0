"""The files that --json and --report write."""

from pathlib import Path
from typing import Any

from frcnn2trt.base.errors import InputError
from frcnn2trt.base.files import clear_for_writing, write_text

_JSON_SIGNATURE = rb'\{\s*"(passed": \w+,\s*"unmatched_allowed|hardware": \{\s*"cpu)"'
_PAGE_SIGNATURE = rb"\s*<!doctype html>.*<title>frcnn2trt "
_FOLDER_FILES = ("model.onnx", "model.engine", "model.json", "model.rtxcache", "verdict.json")


class ReportFiles:
    """Made before any work: it refuses to replace other files, and removes an earlier run's reports."""

    def __init__(self, json_file: Path | None = None, page: Path | None = None) -> None:
        self._json_file = json_file
        self._page = page
        if json_file and page and json_file.resolve() == page.resolve():
            raise InputError(f"--json and --report are both {page}. Give each a file of its own.")
        for path, signature in ((json_file, _JSON_SIGNATURE), (page, _PAGE_SIGNATURE)):
            if path and path.name in _FOLDER_FILES:
                raise InputError(f"Cannot write {path}: output folders use that name. Choose another.")
            if path:
                clear_for_writing(path, signature)

    def write(self, result: Any) -> list[Path]:
        if self._json_file:
            write_text(self._json_file, result.to_json())
        if self._page:
            write_text(self._page, result.to_html())
        return [path for path in (self._json_file, self._page) if path]

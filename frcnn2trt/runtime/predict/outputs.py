"""What `predict` writes, and how it tells its own files from the user's."""

import io
import json
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from frcnn2trt.base.errors import InputError
from frcnn2trt.base.files import is_replaceable, prepare_file, read_bytes, refusal, sha256
from frcnn2trt.data.drawing import colour_of
from frcnn2trt.data.images import ImageFiles
from frcnn2trt.data.results import OUR_RESULTS
from frcnn2trt.data.video import is_ours

RESULTS_NAME = "results.json"
_QUALITY = 92
_MARK = b"Drawn by frcnn2trt"
_HASH_LENGTH = 64
_OUR_LINES = rb'\{"frame": \d+, "seconds"'
_ELSEWHERE = "Choose another --out"
_JPEG_COLOUR_ERROR = 60  # levels, on a line of two pixels


@dataclass
class Predicted:
    """What `predict` wrote, and what it could not read. With no `images` it wrote nothing."""

    drawn: Path  # the folder of images, or the video
    results: Path
    images: int = 0
    detections: int = 0
    failures: list[str] = field(default_factory=list)
    interrupted: bool = False
    dropped: int = 0  # frames of a live source that came too fast


def save_drawing(image: Image.Image, path: Path) -> None:
    """Editors keep a JPEG's comment, so ours also holds a hash of all that follows it."""
    file = io.BytesIO()
    blank = _MARK + b" " + b"0" * _HASH_LENGTH
    image.save(file, "JPEG", quality=_QUALITY, comment=blank)
    head, _, rest = file.getvalue().partition(blank)
    path.write_bytes(head + _MARK + b" " + sha256(rest).encode() + rest)


def claim_images(images: ImageFiles, out: Path) -> dict[str, Path]:
    """Where each image's drawing goes, once it is sure that nobody's file is there or at the results' place."""
    targets = {name: out / drawn for name, drawn in _drawn_names(images.names).items()}
    inputs = {path.resolve() for path in images.paths}
    if out.resolve() == images.root.resolve() or any(target.resolve() in inputs for target in targets.values()):
        raise InputError(f"{out} holds the images, and the drawn images would replace them. {_ELSEWHERE}.")
    if not is_replaceable(out / RESULTS_NAME, OUR_RESULTS):
        raise refusal(out / RESULTS_NAME, _ELSEWHERE)
    unmarked = [path for path in targets.values() if not _is_free_or_marked(path)]
    best_rows = _best_rows(out) if unmarked else {}
    for path in unmarked:
        if not (path in best_rows and _is_unmarked_drawing(path, best_rows[path])):
            raise refusal(path, _ELSEWHERE)
    return targets


def claim_results(path: Path) -> None:
    prepare_file(path)
    if not is_replaceable(path, OUR_RESULTS):
        raise refusal(path, "Choose another --json")


def claim_video(out: Path, name: str) -> Predicted:
    done = _video_files(out, name)
    if done.drawn.exists() and not (done.drawn.is_file() and is_ours(done.drawn)):
        raise refusal(done.drawn, _ELSEWHERE)
    if not is_replaceable(done.results, _OUR_LINES):
        raise refusal(done.results, _ELSEWHERE)
    return done


def unused_video_files(out: Path, name: str) -> Predicted:
    """Under NAME if that is free, and otherwise under NAME.2, NAME.3 and so on."""
    files = _video_files(out, name)
    number = 1
    while os.path.lexists(files.drawn) or os.path.lexists(files.results):
        number += 1
        files = _video_files(out, f"{name}.{number}")
    return files


def _video_files(out: Path, name: str) -> Predicted:
    return Predicted(out / f"{name}.detections.mp4", out / f"{name}.detections.jsonl")


def _drawn_names(names: list[str]) -> dict[str, str]:
    """All different, also where the file system ignores case."""
    stems = {name: str(PurePosixPath(name).with_suffix("")) for name in names}
    uses = Counter(stem.casefold() for stem in stems.values())
    taken = set()
    drawn = {}
    for name, stem in stems.items():
        chosen = stem if uses[stem.casefold()] == 1 else name
        while chosen.casefold() in taken:
            chosen += PurePosixPath(name).suffix or "_"
        taken.add(chosen.casefold())
        drawn[name] = f"{chosen}.jpg"
    return drawn


def _is_free_or_marked(path: Path) -> bool:
    if not is_replaceable(path, b"\xff\xd8.*" + _MARK):
        return False
    rest = read_bytes(path, "image").partition(_MARK)[2] if path.exists() else b""
    if not rest.startswith(b" "):  # the second release wrote no hash
        return True
    return rest[1 : 1 + _HASH_LENGTH] == sha256(rest[1 + _HASH_LENGTH :]).encode()


def _best_rows(out: Path) -> dict[Path, dict[str, Any]]:
    """By each drawing's path, the best detection that the folder's results have for it."""
    with suppress(OSError, ValueError, KeyError):
        best = {row["file_name"]: row for row in reversed(json.loads((out / RESULTS_NAME).read_bytes()))}
        return {out / drawn: best[name] for name, drawn in _drawn_names(list(best)).items()}
    return {}


def _is_unmarked_drawing(path: Path, row: dict[str, Any]) -> bool:
    """The first release left no mark. Its drawings have its encoder's tables, and this box in the class's colour.

    The tables alone prove nothing, since every JPEG that Pillow saves at that quality has them.
    """
    sample = io.BytesIO()
    Image.new("RGB", (1, 1)).save(sample, "JPEG", quality=_QUALITY)
    if not is_replaceable(path, re.escape(sample.getvalue().partition(b"\xff\xc0")[0])):
        return False
    with suppress(OSError, ValueError, KeyError, TypeError, IndexError), Image.open(path) as image:
        x, y, width, height = row["bbox"]
        left = int(x)
        top = int(y)
        right = int(x + width)
        bottom = int(y + height)
        pixels = np.asarray(image)
        outline = [pixels[top, left:right], pixels[bottom - 1, left:right]]
        outline += [pixels[top:bottom, left], pixels[top:bottom, right - 1]]
        errors = np.abs(np.concatenate(outline).astype(int) - colour_of(row["category_id"])).max(axis=1)
        return bool(np.median(errors) < _JPEG_COLOUR_ERROR)
    return False

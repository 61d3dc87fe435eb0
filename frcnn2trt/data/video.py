"""Reading a video file or a camera, and writing a video, through OpenCV."""

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from frcnn2trt.base.errors import InputError, StageError
from frcnn2trt.base.files import PARTIAL_SUFFIX, explaining_write_errors

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".ts", ".mts", ".flv")
_USUAL_RATE = 30.0
_NOTE = b"Drawn by frcnn2trt"
_MARK = struct.pack(">I", 8 + len(_NOTE)) + b"free" + _NOTE  # a box that MP4 players pass over


def is_video(source: str) -> bool:
    return _camera_number(source) is not None or (Path(source).suffix.lower() in SUFFIXES and not Path(source).is_dir())


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_MARK), 0))
        return file.read() == _MARK


class VideoReader:
    """A file's path, or a camera's number."""

    def __init__(self, source: str) -> None:
        camera = _camera_number(source)
        if camera is None and not Path(source).is_file():
            raise InputError(f"Cannot read the video {source}: there is no such file.")
        # An absolute path, because FFmpeg would take a name with a colon for an address.
        self._capture = cv2.VideoCapture(str(Path(source).absolute()) if camera is None else camera)
        if not self._capture.isOpened():
            fix = (
                "It is damaged, or in a format that OpenCV lacks"
                if camera is None
                else "Check that it is there and free"
            )
            raise InputError(f"Cannot open the {'video' if camera is None else 'camera'} {source}. {fix}.")
        self.name = Path(source).stem if camera is None else f"camera{camera}"
        rate, count = self._capture.get(cv2.CAP_PROP_FPS), self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
        self.rate, self.count = rate if 0 < rate <= 1000 else _USUAL_RATE, int(count) if count > 0 else None

    def frames(self, channels: int) -> Iterator[tuple[float, np.ndarray]]:
        """Each one's time in seconds, and the frame in RGB or grey."""
        if channels not in (1, 3):
            raise InputError(f"The model takes {channels} channels, and a video has three.")
        while (frame := self._capture.read()[1]) is not None:
            converted = cv2.cvtColor(frame, cv2.COLOR_BGR2RGB if channels == 3 else cv2.COLOR_BGR2GRAY)
            yield self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, np.atleast_3d(converted)

    def close(self) -> None:
        self._capture.release()


class VideoWriter:
    """An MP4 that takes the place of `path` once it is closed, with the frames that it has by then."""

    def __init__(self, path: Path, rate: float) -> None:
        self._path, self._rate, self._writer = path, rate, cv2.VideoWriter()
        self._partial = path.with_name(f".{os.urandom(6).hex()}{PARTIAL_SUFFIX}.mp4").absolute()

    def write(self, frame: np.ndarray) -> None:
        size = (frame.shape[1], frame.shape[0])
        if not self._writer.isOpened() and not self._writer.open(
            str(self._partial), cv2.VideoWriter.fourcc(*"mp4v"), self._rate, size
        ):
            raise StageError(f"OpenCV cannot write {self._path} with frames of {size[1]}×{size[0]}.")
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        self._writer.release()
        if self._partial.exists():
            with explaining_write_errors(self._path):
                try:
                    with self._partial.open("ab") as file:
                        file.write(_MARK)
                    self._partial.replace(self._path)
                finally:
                    self._partial.unlink(missing_ok=True)


def _camera_number(source: str) -> int | None:
    match = re.fullmatch(r"(/dev/video)?([0-9]{1,3})", source)
    return int(match[2]) if match and (match[1] or not Path(source).exists()) else None

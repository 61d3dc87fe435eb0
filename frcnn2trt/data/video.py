"""Reading a video file, a camera or a network stream, and writing a video, through OpenCV."""

import os
import re
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from frcnn2trt.base.errors import InputError, StageError, counted
from frcnn2trt.base.files import explaining_write_errors
from frcnn2trt.data.containers import missing_bytes
from frcnn2trt.data.decoding import opencv_name

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".avi", ".mkv", ".webm", ".ogv", ".wmv", ".asf", ".flv", ".mxf"),
    *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"),
)
TIMEOUT_SECONDS = 10.0  # for a stream to open, and for each of its frames
_USUAL_RATE = 30.0
_RETRIES = 50  # reads past one that failed, to tell a bad frame from the end
_NOTE = b"Drawn by frcnn2trt"
_MARK = struct.pack(">I", 8 + len(_NOTE)) + b"free" + _NOTE  # a box that MP4 players pass over
_ADDRESS = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
# With an @ after the host, the host may really be part of a password, so this does not match.
_HOST = re.compile(r"(?:[^/?#]*@)?((?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::\d+)?)(?:[/?#][^@]*)?")


class VideoFrame(NamedTuple):
    number: int  # from 0, counting those that are dropped later
    seconds: float
    pixels: np.ndarray


def is_video(source: str) -> bool:
    if _ADDRESS.match(source) or _camera_number(source) is not None:
        return True
    return Path(source).suffix.lower() in SUFFIXES and not Path(source).is_dir()


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_MARK), 0))
        return file.read() == _MARK


class VideoReader:
    """A file's path, a camera's number, or a stream's address.

    Of an address it keeps only the scheme and the host, since cameras also take passwords in the path and the query.
    """

    name: str  # for the files of its results
    title: str  # for messages

    def __init__(self, source: str) -> None:
        self.path: Path | None = None  # if it is a file
        self.failure: str | None = None  # known once the frames have ended, like `note`
        self.note: str | None = None
        self.dropped = 0
        self._lock = threading.Lock()  # a capture must not be released while another thread reads it
        if address := _ADDRESS.match(source):
            self._open_stream(source, address)
        elif (camera := _camera_number(source)) is not None:
            self.name = f"camera{camera}"
            self.title = f"camera {camera}"
            self._open(cv2.VideoCapture(camera), "camera", camera, "Check that it is there and free")
        else:
            self._open_file(Path(source))
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        count = self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
        self.rate = rate if 0 < rate <= 1000 else _USUAL_RATE
        self.count = int(count) if 0 < count < 2**31 else None  # often an estimate
        self.is_live = self.path is None and self.count is None

    def frames(self, channels: int, color: str = "rgb") -> Iterator[VideoFrame]:
        """In the order `color`, or grey."""
        if channels not in (1, 3):
            raise InputError(f"The model takes {channels} channels, and a video has three.")
        start = time.monotonic()
        number = 0
        seconds = 0.0
        while (frame := self._read(number)) is not None:
            if channels == 1 or color == "rgb":
                frame = cv2.cvtColor(frame, cv2.COLOR_BGR2RGB if channels == 3 else cv2.COLOR_BGR2GRAY)
            seconds = time.monotonic() - start if self.is_live else self._position() or number / self.rate
            yield VideoFrame(number, seconds, np.atleast_3d(frame))
            number += 1
        self._judge_the_end(number, seconds)

    def close(self) -> None:
        with self._lock:
            self._capture.release()

    def _open_stream(self, source: str, address: re.Match[str]) -> None:
        host = _HOST.fullmatch(source, address.end())
        self.name = re.sub(r"[^\w.-]+", "_", host[1]).strip("_.") if host else "stream"
        self.title = f"{address[1]}://{host[1] if host else '...'}"
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # quiet, because FFmpeg's messages quote the address
        milliseconds = round(TIMEOUT_SECONDS * 1000)
        timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, milliseconds, cv2.CAP_PROP_READ_TIMEOUT_MSEC, milliseconds]
        capture = cv2.VideoCapture(source, cv2.CAP_FFMPEG, timeouts)
        self._open(capture, "stream", self.title, "Check the address and the password, and that it can be reached")

    def _open_file(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"Cannot read the video {path}: there is no such file.")
        self.path = path
        self.name = path.stem
        self.title = path.name
        capture = cv2.VideoCapture(opencv_name(path))
        self._open(capture, "video", path, "It is damaged, or in a format that OpenCV lacks")
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # a phone's rotation, which some versions leave out by default

    def _open(self, capture: cv2.VideoCapture, kind: str, name: object, fix: str) -> None:
        if not capture.isOpened():
            raise InputError(f"Cannot open the {kind} {name}. {fix}.")
        self._capture = capture

    def _position(self) -> float:
        with self._lock:
            return self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000

    def _read(self, number: int) -> np.ndarray | None:
        start = time.monotonic()
        for attempt in range(_RETRIES):
            with self._lock:
                frame = self._capture.read()[1]
            if frame is not None:
                if attempt and self.path and not self.failure:
                    self.failure = f"{self.title} is damaged: frames are missing after the first {number:,}."
                return frame
            if self.path is None and time.monotonic() - start > 0.9 * TIMEOUT_SECONDS:
                self.failure = f"{self.title} broke off after {counted(number, 'frame')}: it stopped answering."
                break
        return None

    def _judge_the_end(self, count: int, seconds: float) -> None:
        if self.failure:
            return
        length = (self.count or 0) / self.rate
        if not count:
            self.failure = f"{self.title} gave no frames. It is damaged, or in a format that OpenCV lacks."
        elif self.path and (missing := missing_bytes(self.path)):
            self.failure = (
                f"{self.title} is damaged: it is {counted(missing, 'byte')} shorter than it declares, and ends after "
                f"{counted(count, 'frame')}."
            )
        elif self.is_live:
            self.note = f"{self.title} ended or broke off after {counted(count, 'frame')}."
        elif length - seconds > max(2, length / 10):
            self.note = (
                f"The last frame of {self.title} is at {seconds:.1f} s, and it gives a length of {length:.1f} s."
            )


class VideoWriter:
    """An MP4, which `is_ours` knows once it is closed."""

    def __init__(self, path: Path, rate: float) -> None:
        self._path = path
        self._rate = rate
        self._writer = cv2.VideoWriter()

    def write(self, frame: np.ndarray) -> None:
        height, width = frame.shape[:2]
        if not self._writer.isOpened():
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            if not self._writer.open(opencv_name(self._path), codec, self._rate, (width, height)):
                raise StageError(f"OpenCV cannot write a video of {height}×{width} in {self._path.parent}.")
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        if self._writer.isOpened():
            self._writer.release()
            with explaining_write_errors(self._path.parent), self._path.open("ab") as file:
                file.write(_MARK)


def _camera_number(source: str) -> int | None:
    match = re.fullmatch(r"(/dev/video)?([0-9]{1,3})", source)
    return int(match[2]) if match and (match[1] or not Path(source).exists()) else None

"""Whether a video file has been cut short, by the sizes that its container declares.

A count of frames is no evidence. For most containers OpenCV estimates it from the longest track, which may be sound.
"""

import struct
from pathlib import Path
from typing import BinaryIO

_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide", b"styp", b"sidx", b"uuid", b"mfra")
_MATROSKA_HEADER = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_UNKNOWN_RIFF_SIZE = 2**32 - 1


def missing_bytes(path: Path) -> int:
    """For MP4, MOV, AVI, MKV and WebM. Other containers declare no size, so they give 0."""
    with path.open("rb") as file:
        is_matroska = file.read(4) == _MATROSKA_HEADER
        declared = _matroska_end(file) if is_matroska else _chunks_end(file)
    return max(declared - path.stat().st_size, 0)


def _chunks_end(file: BinaryIO) -> int:
    """AVI and MP4 are both a row of chunks, each of which starts with its type and its size."""
    end = 0
    while True:
        file.seek(end)
        head = file.read(16).ljust(16, b"\0")
        if head[:4] == b"RIFF":
            (size,) = struct.unpack("<I", head[4:8])
            size = 0 if size == _UNKNOWN_RIFF_SIZE else size + 8
        elif head[4:8] in _MP4_BOXES:
            size, _, long_size = struct.unpack(">I4sQ", head)
            size = long_size if size == 1 else size
        else:
            return end
        if not 0 < size < 2**48:  # it runs to the file's end, or was written without seeking back
            return end
        end += size


def _matroska_end(file: BinaryIO) -> int:
    file.seek(_ebml_size(file), 1)
    if file.read(4) != _MATROSKA_SEGMENT:
        return 0
    return _ebml_size(file) + file.tell()


def _ebml_size(file: BinaryIO) -> int:
    """Its leading zero bits count its further bytes. All ones mean unknown, which gives 0 here."""
    first = file.read(1)
    length = min(9 - int.from_bytes(first, "big").bit_length(), 8)
    unknown = 2 ** (7 * length) - 1
    size = int.from_bytes(first + file.read(length - 1), "big") & unknown
    return 0 if size == unknown else size

"""Running a converted model over a video or a camera. Decoding, inference and writing each have a thread."""

import json
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from frcnn2trt.base.batching import batches
from frcnn2trt.base.errors import InputError
from frcnn2trt.base.files import atomic_file, is_replaceable, prepare_folder, refusal
from frcnn2trt.base.progress import Progress
from frcnn2trt.data.drawing import draw
from frcnn2trt.data.results import coco_fields
from frcnn2trt.data.video import VideoReader, VideoWriter, is_ours
from frcnn2trt.runtime.detector import Detector
from frcnn2trt.runtime.feed import size_of
from frcnn2trt.runtime.inputs import above
from frcnn2trt.runtime.prediction import Predicted
from frcnn2trt.spec.kinds.kind import Detections

Item = TypeVar("Item")

_IN_FLIGHT = 4  # frames on either side of the detector, which bounds memory
_FRAMES_UNCOUNTED = 0.02  # a file's own count is an estimate


def predict_video(
    detector: Detector, video: VideoReader, out: Path, thresholds: np.ndarray, progress: Progress
) -> Predicted:
    """Ctrl-C ends it early, with both files whole up to there. That is how a camera is stopped."""
    contract, done = detector.contract, _claim_outputs(out, video.name)

    def write(lines: BinaryIO, seconds: float, frame: np.ndarray, found: Detections) -> None:
        drawn.write(np.asarray(draw(frame, above(found, thresholds), contract)))
        rows = coco_fields(found, size_of(frame), contract)
        records = [{"category_id": label, "class": contract.classes[label], **fields} for label, fields in rows]
        lines.write(
            json.dumps({"frame": done.images, "seconds": round(seconds, 3), "detections": records}).encode() + b"\n"
        )
        done.images, done.detections = done.images + 1, done.detections + len(records)

    with progress.stage("Predict") as stage, atomic_file(done.results) as lines:
        drawn, writes = VideoWriter(done.drawn, video.rate), deque[Future[None]]()
        with closing(drawn), ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            try:
                frames = _read_ahead(video.frames(contract.channels), reader)
                for group in batches(frames, [min(contract.input.batch.opt, detector.batch_size)]):
                    for (seconds, frame), found in zip(
                        group, detector([each for _, each in group], masks="compact"), strict=True
                    ):
                        writes.append(writer.submit(write, lines, seconds, frame, found))
                    while len(writes) > _IN_FLIGHT:
                        writes.popleft().result()
                    stage.update(f"frame {done.images:,}", done.images, video.count)
            except (KeyboardInterrupt, SystemExit):
                done.interrupted = True
        for each in writes:
            each.result()
        if not done.images and not done.interrupted:
            raise InputError(f"{video.name} gave no frames. It is damaged, or in a format that OpenCV lacks.")
        stage.result = f"{done.images:,} frames, {done.detections:,} detections"
    if video.count and not done.interrupted and video.count - done.images > 2 + _FRAMES_UNCOUNTED * video.count:
        done.failures.append(
            f"{video.name} ends after {done.images:,} of its {video.count:,} frames. It may be damaged."
        )
    return done


def _read_ahead(items: Iterator[Item], thread: Executor) -> Iterator[Item]:
    coming = deque(thread.submit(next, items, None) for _ in range(_IN_FLIGHT))
    while (item := coming.popleft().result()) is not None:
        coming.append(thread.submit(next, items, None))
        yield item


def _claim_outputs(out: Path, name: str) -> Predicted:
    done = Predicted(out / f"{name}.detections.mp4", out / f"{name}.detections.jsonl")
    if done.drawn.exists() and not (done.drawn.is_file() and is_ours(done.drawn)):
        raise refusal(done.drawn, "Choose another --out")
    if not is_replaceable(done.results, rb'\{"frame": 0, "seconds"'):
        raise refusal(done.results, "Choose another --out")
    prepare_folder(out)
    return done

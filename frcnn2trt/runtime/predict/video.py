"""Running a converted model over a video, a camera or a stream. Decoding, inference and writing each have a thread."""

import json
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import numpy as np

from frcnn2trt.base.errors import InputError, counted
from frcnn2trt.base.files import explaining_write_errors, partial_files
from frcnn2trt.base.ownership import move_in
from frcnn2trt.base.progress import Progress
from frcnn2trt.data.drawing import draw
from frcnn2trt.data.results import coco_fields
from frcnn2trt.data.video import VideoFrame, VideoReader, VideoWriter
from frcnn2trt.runtime.detector import Detector
from frcnn2trt.runtime.feed import size_of
from frcnn2trt.runtime.inputs import above
from frcnn2trt.runtime.predict.outputs import Predicted, claim_video, unused_video_files
from frcnn2trt.runtime.tiles import Tiling
from frcnn2trt.spec.kinds.kind import Detections

_WAITING_WRITES = 4  # which bounds memory


def predict_video(
    detector: Detector, video: VideoReader, out: Path, thresholds: np.ndarray, tiling: Tiling | None, progress: Progress
) -> Predicted:
    """However it ends, both files are whole up to there. Ctrl-C is how a camera is stopped, so it raises nothing.

    Only a run over the whole of an intact file replaces earlier results. Any other takes names that are free.
    """
    contract = detector.contract
    tile = tiling.size if tiling else None
    done = claim_video(out, video.name) if video.path else unused_video_files(out, video.name)

    def write(drawn: VideoWriter, lines: BinaryIO, frame: VideoFrame, found: Detections) -> None:
        drawn.write(np.asarray(draw(frame.pixels, above(found, thresholds), contract, tile)))
        rows = coco_fields(found, size_of(frame.pixels), contract)
        records = [{"category_id": label, "class": contract.classes[label], **fields} for label, fields in rows]
        line = {"frame": frame.number, "seconds": round(frame.seconds, 3), "detections": records}
        lines.write(json.dumps(line).encode() + b"\n")
        done.images += 1
        done.detections += len(records)

    stopped_by: BaseException | None = None
    writes: deque[Future[None]] = deque()
    with progress.stage("Predict") as stage, partial_files(out) as partial, explaining_write_errors(done.results):
        with (
            partial(".jsonl").open("wb") as lines,
            closing(VideoWriter(partial(".mp4"), video.rate)) as drawn,
            closing(detector.stream_video(video, tiling)) as results,
            ThreadPoolExecutor(1) as writer,
        ):
            try:
                for frame, found in results:
                    writes.append(writer.submit(write, drawn, lines, frame, found))
                    while len(writes) > _WAITING_WRITES:
                        writes[0].result()  # a failed write stays in the queue, to be raised below
                        writes.popleft()
                    stage.update(f"frame {frame.number:,}", frame.number, video.count)
            except BaseException as error:
                stopped_by = error
        for each in writes:
            each.result()
        if done.images:
            if stopped_by or video.failure or not video.path:
                _move_aside(done, unused_video_files(out, video.name), progress)
            move_in(partial(".mp4"), done.drawn, "video")
            move_in(partial(".jsonl"), done.results, "video")
        done.interrupted = isinstance(stopped_by, KeyboardInterrupt)
        if stopped_by and not done.interrupted:
            if done.images:
                progress.notice(f"The results for the first {counted(done.images, 'frame')} are in {done.results}.")
            raise stopped_by
        if video.failure and not done.images:
            raise InputError(video.failure)
        stage.result = f"{counted(done.images, 'frame')}, {counted(done.detections, 'detection')}"
    done.dropped = video.dropped
    done.failures = [video.failure] if video.failure else []
    return done


def _move_aside(done: Predicted, unused: Predicted, progress: Progress) -> None:
    if unused.results != done.results:
        progress.notice(f"The earlier {done.results.name} is kept, and this run's is {unused.results.name}.")
    done.drawn = unused.drawn
    done.results = unused.results

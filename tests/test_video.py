import json
import signal
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest
from support import assert_same_detections, cli, example_model, frames, torchvision_detections
from torchvision.transforms.functional import to_tensor

from frcnn2trt.data import video
from frcnn2trt.runtime.detector import Detector


def write_video(path, count):
    writer, scenes = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 20, (256, 192)), frames(6)
    for number in range(count):
        writer.write(scenes[number % 6][..., ::-1].copy())
    writer.release()
    return path


def read_video(path):
    capture = cv2.VideoCapture(str(path))
    while (frame := capture.read()[1]) is not None:
        yield frame[..., ::-1].copy()


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_frame_gets_its_line_and_is_drawn(exported, tmp_path):
    source = write_video(tmp_path / "belt.avi", 12)
    for _ in range(2):
        cli("predict", exported("ranged"), source, "--out", tmp_path)
    lines, originals = lines_of(tmp_path / "belt.detections.jsonl"), list(read_video(source))
    assert [(line["frame"], line["seconds"]) for line in lines] == [(number, number / 20) for number in range(12)]
    found = [
        {
            "boxes": [[x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in line["detections"])],
            "labels": [each["category_id"] for each in line["detections"]],
            "scores": [each["score"] for each in line["detections"]],
        }
        for line in lines
    ]
    assert_same_detections(found, torchvision_detections(example_model(), list(map(to_tensor, originals))))
    for drawn, original in zip(read_video(tmp_path / "belt.detections.mp4"), originals, strict=True):
        assert 0.01 < (np.abs(drawn.astype(int) - original).max(axis=2) > 60).mean() < 0.5


def test_decoding_runs_ahead_of_the_detector_but_only_so_far(exported, tmp_path, monkeypatch):
    """A file stands in for the camera."""
    source, read, leads = write_video(tmp_path / "belt.avi", 40), [], []
    capture, stock, detect = cv2.VideoCapture, video.VideoReader.frames, Detector.__call__
    monkeypatch.setattr(cv2, "VideoCapture", lambda camera: capture(str(source)) if camera == 0 else None)
    monkeypatch.setattr(video.VideoReader, "frames", lambda *given: (read.append(1) or each for each in stock(*given)))
    monkeypatch.setattr(
        Detector,
        "__call__",
        lambda *given, **options: leads.append(len(read) - len(leads)) or detect(*given, **options),
    )
    cli("predict", exported("ranged"), "0", "--out", tmp_path)
    assert len(lines_of(tmp_path / "camera0.detections.jsonl")) == 40
    assert 1 < max(leads) <= 6


def test_ctrl_c_leaves_playable_output(exported, tmp_path):
    command = [
        sys.executable,
        "-m",
        "frcnn2trt",
        "predict",
        exported("ranged"),
        write_video(tmp_path / "long.avi", 3000),
    ]
    with subprocess.Popen(
        [*command, "--out", tmp_path], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not list(tmp_path.glob(".*.mp4")):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert (
        0
        < len(lines_of(tmp_path / "long.detections.jsonl"))
        == len(list(read_video(tmp_path / "long.detections.mp4")))
        < 3000
    )
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(("keep", "message"), [(0, "Cannot open the video"), (0.5, "of its 40 frames")])
def test_a_damaged_video_is_named(exported, tmp_path, keep, message):
    data = write_video(tmp_path / "cut.avi", 40).read_bytes()
    (tmp_path / "cut.avi").write_bytes(data[: int(keep * len(data))])
    assert message in cli("predict", exported("ranged"), tmp_path / "cut.avi", "--out", tmp_path, status=2)


def test_somebody_elses_video_is_not_replaced(exported, tmp_path):
    (tmp_path / "belt.detections.mp4").write_bytes(b"mine")
    cli("predict", exported("ranged"), write_video(tmp_path / "belt.avi", 2), "--out", tmp_path, status=2)
    assert (tmp_path / "belt.detections.mp4").read_bytes() == b"mine"

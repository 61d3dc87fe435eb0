import itertools
import json
import re
import signal
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from support import CONFIG, assert_same_detections, cli, example_model, frames, torchvision_detections
from torchvision.transforms.functional import to_tensor

import frcnn2trt
from frcnn2trt.data import video
from frcnn2trt.data.video_writer import VideoWriter
from frcnn2trt.runtime.onnx_runner import OnnxRunner

SMALL_FRAMES = frames(10, (48, 64))
SPARSE = [0, 1, 2, 3, 10, 20, 21, 40, 41, 600]


def write_video(path, count):
    writer, scenes = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 20, (256, 192)), frames(6)
    for number in range(count):
        writer.write(scenes[number % 6][..., ::-1].copy())
    writer.release()
    return path


def read_video(path):
    with av.open(str(path)) as file:
        yield from (frame.to_ndarray(format="rgb24") for frame in file.decode(video=0))


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_frame_gets_its_line_and_is_drawn(exported, tmp_path):
    source = write_video(tmp_path / "belt.avi", 4)
    for _ in range(2):
        cli("predict", exported("ranged"), source, "--out", tmp_path)
    lines, originals = lines_of(tmp_path / "belt.detections.jsonl"), list(read_video(source))
    assert [(line["frame"], line["seconds"]) for line in lines] == [(number, number / 20) for number in range(4)]
    found = [
        {
            "boxes": [[x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in line["detections"])],
            "labels": [each["category_id"] for each in line["detections"]],
            "scores": [each["score"] for each in line["detections"]],
        }
        for line in lines
    ]
    names = frcnn2trt.load_config(CONFIG).model.classes
    assert all(each["category_name"] == names[each["category_id"]] for line in lines for each in line["detections"])
    assert_same_detections(found, torchvision_detections(example_model(), list(map(to_tensor, originals))))
    for drawn, original in zip(read_video(tmp_path / "belt.detections.mp4"), originals, strict=True):
        assert 0.01 < (np.abs(drawn.astype(int) - original).max(axis=2) > 60).mean() < 0.5


def test_a_cameras_number_is_opened_and_no_recording_replaces_another(exported, tmp_path, monkeypatch):
    """A file stands in for the camera."""
    source = write_video(tmp_path / "camera0.avi", 2)
    opened = av.open
    monkeypatch.setattr(
        av, "open", lambda name, *rest, **more: opened(source) if name == "/dev/video0" else opened(name, *rest, **more)
    )
    for name in ("camera0", "camera0.2"):
        cli("predict", exported("ranged"), "0", "--out", tmp_path, "--tile")
        assert len(lines_of(tmp_path / f"{name}.detections.jsonl")) == 2
    (tmp_path / "camera0.detections.mp4").unlink()
    assert "did not write" in cli("predict", exported("ranged"), source, "--out", tmp_path, status=2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_stopped_run_leaves_playable_output_beside_the_finished_one(exported, tmp_path, number):
    cli("predict", exported("ranged"), write_video(tmp_path / "long.avi", 2), "--out", tmp_path)
    source = write_video(tmp_path / "long.avi", 300)
    with subprocess.Popen(
        [sys.executable, "-m", "frcnn2trt", "predict", exported("ranged"), source, "--out", tmp_path],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        while process.poll() is None and not list(tmp_path.glob(".*.mp4")):
            time.sleep(0.01)
        process.send_signal(number)
        assert "The earlier long.detections.jsonl is kept" in process.communicate()[0]
    assert process.returncode == 128 + number
    assert len(lines_of(tmp_path / "long.detections.jsonl")) == 2
    lines = lines_of(tmp_path / "long.2.detections.jsonl")
    assert 0 < len(lines) == len(list(read_video(tmp_path / "long.2.detections.mp4"))) < 300
    assert not list(tmp_path.glob(".*.partial*"))


def test_a_run_that_fails_replaces_nothing(exported, tmp_path, monkeypatch):
    command = ("predict", exported("ranged"), write_video(tmp_path / "belt.avi", 4), "--out", tmp_path)
    cli(*command)
    before = {path: path.read_bytes() for path in tmp_path.glob("belt.*")}
    run = OnnxRunner.__call__
    calls = itertools.count()

    def failing(*arguments):
        if next(calls) >= 2:
            raise frcnn2trt.StageError("The GPU fell off the bus.")
        return run(*arguments)

    monkeypatch.setattr(OnnxRunner, "__call__", failing)
    assert "the first 2 frames are in" in cli(*command, status=1)
    cli(*command, status=1)  # this one gets no frame done
    assert {path: path.read_bytes() for path in before} == before
    added = {path.name for path in tmp_path.iterdir() if path not in before} - {".frcnn2trt"}
    assert added == {"belt.2.detections.jsonl", "belt.2.detections.mp4"}


@pytest.mark.parametrize(("keep", "message"), [(0, "Cannot open the video"), (0.7, "shorter than it declares")])
def test_a_damaged_video_is_named_and_replaces_nothing(exported, tmp_path, keep, message):
    data = write_video(tmp_path / "cut.avi", 3).read_bytes()
    cli("predict", exported("ranged"), tmp_path / "cut.avi", "--out", tmp_path)
    (tmp_path / "cut.avi").write_bytes(data[: int(keep * len(data))])
    assert message in cli("predict", exported("ranged"), tmp_path / "cut.avi", "--out", tmp_path, status=2)
    assert len(lines_of(tmp_path / "cut.detections.jsonl")) == 3


def encode(path, codec="libx264", times=range(10), sound_seconds=0, sound="pcm_s16le", rate=10, turn=0, **options):
    """As FFmpeg writes it, with frames at these multiples of 1 / `rate`."""
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec, rate, width=64, height=48)
        if turn:
            stream.set_display_rotation(turn)
        track = file.add_stream(sound, 48_000, layout="mono") if sound_seconds else None
        for frame, when in zip(SMALL_FRAMES, times, strict=True):
            frame = av.VideoFrame.from_ndarray(frame, "rgb24")
            frame.pts = when
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if track:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 48_000 * sound_seconds), np.int16), "s16", "mono")
            silence.sample_rate = 48_000
            silence.pts = 0
            file.mux(track.encode(silence) + track.encode())
    return path


def read_all(path):
    assert video.is_video(str(path))
    with closing(video.VideoReader(str(path))) as reader:
        return [frame.seconds for frame in reader.frames(3)], reader.failure


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("longer sound.mkv", {"sound_seconds": 3}),
        ("varying rate.mkv", {"times": SPARSE}),
        *((f"sparse.{suffix}", {"times": SPARSE, "codec": "mpeg4"}) for suffix in ("mp4", "avi")),
        *((f"sound.{suffix}", {"sound_seconds": 3, "sound": "aac"}) for suffix in ("mkv", "mp4", "flv", "ts")),
        ("sound.webm", {"codec": "libvpx", "sound_seconds": 1, "sound": "libopus"}),
        ("slow motion.mkv", {"rate": 960}),
        ("late start.mkv", {"output_ts_offset": "100"}),
        ("late start.flv", {"output_ts_offset": "100"}),
        ("windows.wmv", {"codec": "wmv2"}),
        ("é: \udcff.mov", {}),
        ("live.mkv", {"live": "1"}),
        ("fragments.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("phone.3gp", {}),
        ("raw.h264", {}),
        ("camcorder.ts", {}),
    ],
)
def test_an_intact_video_is_read_whole_and_not_called_damaged(tmp_path, name, options):
    seconds, failure = read_all(encode(tmp_path / name, **options))
    assert failure is None
    assert len(seconds) == 10
    assert seconds == sorted(set(seconds))


@pytest.mark.parametrize("inside_frame", [0, 20], ids=["between frames", "inside one"])
@pytest.mark.parametrize(("name", "options"), [("a.mkv", {}), ("a.mp4", {"movflags": "faststart"}), ("a.avi", {})])
def test_a_cut_shows_in_each_container_that_declares_its_length(tmp_path, name, options, inside_frame):
    path = encode(tmp_path / name, "mpeg4", **options)
    assert read_all(path)[1] is None
    with av.open(str(path)) as file:
        last = [bytes(packet) for packet in file.demux() if packet.size][-1]
    data = path.read_bytes()
    header = {"a.mkv": 7, "a.mp4": 0, "a.avi": 8}[name]
    path.write_bytes(data[: data.rindex(last) + (inside_frame or -header)])
    assert "shorter than it declares" in read_all(path)[1]


def test_a_recording_that_starts_between_keyframes_or_was_piped_is_not_damaged(tmp_path):
    with av.open(str(tmp_path / "late.ts"), "w") as file:
        stream = file.add_stream("libx264", 10, width=64, height=48, options={"g": "5", "bf": "0"})
        packets = [each for frame in SMALL_FRAMES for each in stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24"))]
        file.mux((packets + stream.encode())[2:])
    seconds, failure = read_all(tmp_path / "late.ts")
    assert (len(seconds) >= 5, failure) == (True, None)

    with (tmp_path / "piped.avi").open("wb") as sink, av.open(SimpleNamespace(write=sink.write), "w", "avi") as file:
        stream = file.add_stream("mpeg4", 10, width=64, height=48)
        file.mux([each for frame in SMALL_FRAMES for each in stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24"))])
    assert read_all(tmp_path / "piped.avi") == (pytest.approx(np.arange(10) / 10), None)


def test_thousands_of_sound_packets_between_two_frames_are_no_damage(tmp_path):
    with av.open(str(tmp_path / "still.mkv"), "w") as file:
        stream = file.add_stream("mpeg4", 1, width=64, height=48)
        sound = file.add_stream("pcm_s16le", 8000, layout="mono")
        for second in (0, 5):
            frame = av.VideoFrame.from_ndarray(SMALL_FRAMES[second], "rgb24")
            frame.pts = second
            file.mux(stream.encode(frame))
        for number in range(5000):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 8 * number
            file.mux(sound.encode(silence))
    assert read_all(tmp_path / "still.mkv") == ([0, 5], None)


@pytest.mark.parametrize("turn", [0, 90, 180, -90])
def test_a_phones_video_is_upright_as_opencv_shows_it(tmp_path, turn):
    path = encode(tmp_path / "phone.mp4", turn=turn)
    capture = cv2.VideoCapture(str(path))
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    shown = capture.read()[1]
    for channels, expected in ((3, shown), (1, cv2.cvtColor(shown, cv2.COLOR_BGR2GRAY)[..., None])):
        with closing(video.VideoReader(str(path))) as reader:
            assert np.abs(next(reader.frames(channels, "bgr")).pixels.astype(int) - expected).mean() < 1


@pytest.mark.parametrize("fragmented", [False, True])
@pytest.mark.parametrize("rate", [200 / 3, 30_000 / 1001, 5000, 1 / 600])
def test_any_rate_and_size_is_written_at_its_own_pace(tmp_path, rate, fragmented):
    times = np.array([0, 1, 2, 5]) / rate
    with closing(VideoWriter(tmp_path / "a.mp4", rate, fragmented)) as writer:
        for frame, seconds in zip(SMALL_FRAMES, times, strict=False):
            writer.write(frame[:47, :63], seconds)
    assert read_all(tmp_path / "a.mp4") == (pytest.approx(times, abs=2e-5), None)
    assert next(read_video(tmp_path / "a.mp4")).shape == (47, 63, 3)


def test_a_frame_that_cannot_be_decoded_is_named_and_does_not_end_the_video(tmp_path):
    data = bytearray(write_video(tmp_path / "a.avi", 8).read_bytes())
    starts = [match.start() for match in re.finditer(b"\xff\xd8\xff", data)]
    data[starts[3] : starts[4] - 16] = bytes(starts[4] - 16 - starts[3])
    (tmp_path / "a.avi").write_bytes(data)
    seconds, failure = read_all(tmp_path / "a.avi")
    assert len(seconds) == 7
    assert "frames are missing after the first 3" in failure


def test_somebody_elses_video_is_not_replaced(exported, tmp_path):
    (tmp_path / "belt.detections.mp4").write_bytes(b"mine")
    cli("predict", exported("ranged"), write_video(tmp_path / "belt.avi", 2), "--out", tmp_path, status=2)
    assert (tmp_path / "belt.detections.mp4").read_bytes() == b"mine"

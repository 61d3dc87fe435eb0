"""`detector.stream`, and live streams. Each camera is served by the test itself."""

import itertools
import json
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing
from unittest.mock import Mock

import av
import numpy as np
import pytest
from camera import PASSWORD, served_camera
from support import IMAGES, assert_same_detections, cli, example_model, frames, sample_images, torchvision_detections

import frcnn2trt
from frcnn2trt.data import video
from frcnn2trt.runtime import streaming
from frcnn2trt.runtime.streaming import ReadAhead

FRAMES = frames(6)


@pytest.fixture
def detector(exported):
    return frcnn2trt.load(exported("ranged"), "onnx")


@pytest.fixture(autouse=True)
def no_reader_is_left():
    yield
    assert not readers()


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("frcnn2trt")]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_results_come_in_order_and_in_batches(detector, monkeypatch):
    def camera():
        buffer = np.empty_like(FRAMES[0])
        for frame in FRAMES:
            buffer[:] = frame
            yield buffer

    monkeypatch.setattr(streaming, "_BATCH_WAIT_SECONDS", 20)
    sizes = []
    run = detector.runner.session.run
    detector.runner.session.run = lambda names, feed, _: sizes.append(len(feed["images"])) or run(names, feed)
    detector.batch_size = 4
    assert_same_detections(list(detector.stream(camera())), torchvision_detections(example_model(), sample_images(6)))
    assert sizes == [4, 2]


def test_a_result_never_waits_for_a_frame_that_is_not_coming(detector):
    answered = threading.Event()

    def one_then_another():
        yield FRAMES[0]
        assert answered.wait(20)
        yield FRAMES[1]

    detector.batch_size = 4
    assert len([answered.set() for _ in detector.stream(one_then_another())]) == 2


def test_at_any_size_a_frames_result_does_not_depend_on_its_neighbours(exported):
    detector = frcnn2trt.load(exported("any"), "onnx")
    detector.batch_size = 4
    given = [*frames(1, (300, 200)), *frames(1, (200, 300))]
    assert_same_detections(list(detector.stream(given)), [detector([frame])[0] for frame in given])


def test_it_is_lazy_and_reads_ahead_only_so_far(detector):
    read = []
    results = detector.stream(read.append(1) or frame for frame in itertools.cycle(FRAMES))
    assert not read
    for taken, _ in enumerate(results, 1):
        wait_until(lambda taken=taken: len(read) >= taken + 4)
        assert len(read) == taken + 4
        if taken == 3:
            results.close()


def test_an_early_break_ends_the_thread(detector):
    before = threading.active_count()
    for _ in detector.stream(itertools.cycle(FRAMES)):
        assert threading.active_count() == before + 1
        break
    assert threading.active_count() == before


@pytest.mark.parametrize(("last", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: None, frcnn2trt.InputError)])
def test_the_sources_error_comes_after_the_results_before_it(detector, last, error):
    def source():
        yield from FRAMES[:3]
        yield last()

    results = detector.stream(source())
    assert len(list(itertools.islice(results, 3))) == 3
    with pytest.raises(error):
        next(results)


def test_wrong_arguments_are_refused_at_the_call(detector):
    with pytest.raises(frcnn2trt.InputError, match=r"Pass \[frame\]"):
        detector.stream(FRAMES[0])
    with pytest.raises(frcnn2trt.InputError, match="from 0 to 1"):
        detector.stream(FRAMES, min_score=50)


def test_a_live_source_keeps_only_its_newest():
    with ReadAhead(iter(range(100)), 1, live=True) as reader:
        wait_until(lambda: reader.dropped == 96)
        assert list(reader) == [[96], [97], [98], [99]]


def test_an_address_gives_its_frames_detections(exported):
    detector = frcnn2trt.load(exported("ranged"), "onnx", color="bgr")
    with served_camera(count=4) as address, pytest.warns(UserWarning, match="ended or broke off after 4 frames"):
        found = list(detector.stream(address, min_score=0.9))
    expected = detector([frame[..., ::-1] for frame in FRAMES[:4]], min_score=0.9)
    assert_same_detections(found, expected, box=3, score=0.1)  # the camera's JPEG is lossy


def test_predict_counts_what_it_drops_and_keeps_the_password_to_itself(exported, tmp_path, capfd):
    with served_camera(count=40, seconds_apart=0) as address:
        said = "".join(cli("predict", exported("ranged"), address, "--out", tmp_path, "--verbose") for _ in range(2))
        said += cli("predict", exported("ranged"), address.replace("admin", "guest"), status=2)
        said += cli("predict", address, exported("ranged") / "model.onnx", status=2)
    first, second = sorted(tmp_path.glob("127.0.0.1_*.jsonl"), key=lambda path: len(path.name))
    assert second.name == first.name.replace(".detections", ".2.detections")
    numbers = [json.loads(line)["frame"] for line in first.read_text().splitlines()]
    assert numbers == sorted(set(numbers))
    assert numbers[-1] == 39
    assert f"Dropped {40 - len(numbers)} frames" in said
    assert "Cannot open the stream http://127.0.0.1:" in said
    assert PASSWORD not in said + "".join(capfd.readouterr())
    assert not [path for path in tmp_path.iterdir() if PASSWORD.encode() in path.name.encode() + path.read_bytes()]


def test_a_stream_that_hangs_keeps_its_results(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(video, "TIMEOUT_SECONDS", 1.0)
    with served_camera(count=4, then_hang=True) as address:
        assert "stopped answering" in cli("predict", exported("ranged"), address, "--out", tmp_path, status=2)
    assert recorded(tmp_path) == (4, 4)


def recorded(folder):
    """How many lines and frames can be read from the one recording there."""
    (results,) = folder.glob("1*.jsonl")
    lines = [json.loads(line) for line in results.read_text().splitlines()]
    with closing(video.VideoReader(str(results.with_suffix(".mp4")))) as drawn:
        return len(lines), len(list(drawn.frames(3)))


@pytest.mark.parametrize("end", ["full disk", "SIGHUP", "SIGKILL"])
def test_a_recording_is_readable_however_it_ends_and_outlasts_the_next_run(exported, tmp_path, end):
    """A limit on the size of a file stands in for the full disk."""

    def prepare():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        if end == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    def lines():
        return sum(path.read_bytes().count(b"\n") for path in tmp_path.glob("1*.jsonl"))

    with served_camera(count=10_000, seconds_apart=0.005) as address:
        command = [sys.executable, "-B", "-m", "frcnn2trt", "predict", exported("ranged"), address, "--out", tmp_path]
        with subprocess.Popen(command, preexec_fn=prepare, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
            while run.poll() is None and end != "full disk" and lines() < 5:
                time.sleep(0.01)
            if end != "full disk":
                run.send_signal(signal.Signals[end])
            said = run.communicate()[0].decode()
    assert run.returncode == {"full disk": 1, "SIGHUP": 129, "SIGKILL": -9}[end], said
    assert end != "full disk" or ("Free some space" in said and "frames are in" in said)
    kept = recorded(tmp_path)
    assert kept[0] >= kept[1] >= 3
    assert kept[0] - kept[1] <= {"full disk": 7, "SIGHUP": 0, "SIGKILL": 2}[end]  # the first keeps lines while they fit
    cli("predict", exported("ranged"), IMAGES / "shapes_1.jpg", "--out", tmp_path)
    assert recorded(tmp_path) == kept


def test_leaving_a_silent_camera_does_not_wait_for_its_timeout(detector, monkeypatch):
    monkeypatch.setattr(streaming, "_STOP_WAIT_SECONDS", 0.1)
    with served_camera(count=70, seconds_apart=0, then_hang=True) as address:
        results = detector.stream(address)
        next(results)
        time.sleep(0.3)  # the reader has used up the frames by now
        start = time.monotonic()
        results.close()
        assert time.monotonic() - start < video.TIMEOUT_SECONDS / 4
        assert readers()
    wait_until(lambda: not readers())


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://admin:s3@cret@127.0.0.1:554/live", "rtsp://127.0.0.1:554"),
        ("rtsp://127.0.0.1/user=admin_password=s3cret", "rtsp://127.0.0.1"),
        ("rtsp://admin:12/s3cret@127.0.0.1/live", "rtsp://..."),
        ("http://127.0.0.1/video?pwd=x@s3cret", "http://..."),
        ("rtsp://admin:s3cret", "rtsp://..."),
    ],
)
def test_no_part_of_a_password_is_shown_wherever_it_stands(monkeypatch, address, shown):
    """A refusal stands in for PyAV, so that no address is contacted."""
    monkeypatch.setattr(av, "open", Mock(side_effect=av.error.InvalidDataError(1, "Invalid data", address)))
    with pytest.raises(frcnn2trt.InputError) as caught:
        video.VideoReader(address)
    assert str(caught.value).startswith(f"Cannot open the stream {shown}. Check")
    assert "cret" not in "".join(traceback.format_exception(caught.value))

"""`detector.stream`, and live streams. Each camera is served by the test itself."""

import itertools
import json
import threading
import time

import cv2
import numpy as np
import pytest
from camera import PASSWORD, served_camera
from support import assert_same_detections, cli, example_model, frames, sample_images, torchvision_detections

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
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("frcnn2trt")]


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
    with served_camera(count=200, seconds_apart=0) as address:
        said = "".join(cli("predict", exported("ranged"), address, "--out", tmp_path, "--verbose") for _ in range(2))
        said += cli("predict", exported("ranged"), address.replace("admin", "guest"), status=2)
        said += cli("predict", address, exported("ranged") / "model.onnx", status=2)
    first, second = sorted(tmp_path.glob("127.0.0.1_*.jsonl"), key=lambda path: len(path.name))
    assert second.name == first.name.replace(".detections", ".2.detections")
    numbers = [json.loads(line)["frame"] for line in first.read_text().splitlines()]
    assert numbers == sorted(set(numbers))
    assert numbers[-1] == 199
    assert f"Dropped {200 - len(numbers)} frames" in said
    assert "Cannot open the stream http://127.0.0.1:" in said
    assert PASSWORD not in said + "".join(capfd.readouterr())
    assert not [path for path in tmp_path.iterdir() if PASSWORD.encode() in path.name.encode() + path.read_bytes()]


def test_a_stream_that_hangs_keeps_its_results(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(video, "TIMEOUT_SECONDS", 1.0)
    with served_camera(count=4, then_hang=True) as address:
        assert "stopped answering" in cli("predict", exported("ranged"), address, "--out", tmp_path, status=2)
    drawn, results = sorted(tmp_path.iterdir(), reverse=True)
    assert len(results.read_text().splitlines()) == cv2.VideoCapture(str(drawn)).get(cv2.CAP_PROP_FRAME_COUNT) == 4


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
    """A capture that opens nothing stands in for OpenCV's, so that no address is contacted."""
    closed = cv2.VideoCapture()
    monkeypatch.setattr(cv2, "VideoCapture", lambda *arguments: closed)
    with pytest.raises(frcnn2trt.InputError) as caught:
        video.VideoReader(address)
    assert str(caught.value).startswith(f"Cannot open the stream {shown}. Check")

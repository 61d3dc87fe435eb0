"""The engine runner's own logic, on the stand-ins of stand_ins.py. No engine runs here: test_gpu.py does that."""

import functools
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from stand_ins import CupyModule, Exported, runtime_module, with_gpu
from support import SIZE, assert_same_detections, example_model, frames, sample_images, torchvision_detections

import frcnn2trt
from frcnn2trt.engine import cuda
from frcnn2trt.engine.backend import Backend
from frcnn2trt.runtime import loading
from frcnn2trt.runtime.detector import Detector
from frcnn2trt.runtime.engine_runner import EngineRunner
from frcnn2trt.runtime.feed import make_feed, padded_size
from frcnn2trt.runtime.tensors import GpuFrame, device_feed


@pytest.fixture
def driver(monkeypatch):
    gc.freeze()  # so that only this test's objects are searched
    yield with_gpu(monkeypatch)
    gc.collect()  # while the stand-in is still in place
    gc.unfreeze()


@pytest.fixture
def detector_on(driver, exported, tmp_path):
    def make(backend, variant="ranged"):
        plan = (exported(variant) / "model.onnx").read_bytes()
        runner = EngineRunner(plan, Backend(backend, runtime_module(driver)), tmp_path / "cache")
        return Detector(runner, frcnn2trt.load(exported(variant)).contract)

    return make


@functools.cache
def expected_for(seed):
    return torchvision_detections(example_model(), sample_images(1, first_seed=seed))[0]


def assert_follows_each_input(detector, counts):
    for seed, count in enumerate(counts):
        expected = [expected_for(each) for each in range(seed, seed + count)]
        assert_same_detections(detector(frames(count, first_seed=seed)), expected)


def test_each_repeated_shape_keeps_its_own_graph(detector_on, driver):
    with detector_on("tensorrt") as detector:
        assert_follows_each_input(detector, [1, 3, 1, 3, 2, 1, 3])
    assert (driver.calls.count("cuGraphInstantiate"), driver.calls.count("cuGraphLaunch")) == (2, 4)


def test_a_failed_capture_is_announced_once_and_the_engine_runs_on(detector_on, driver):
    driver.refuses_capture = True
    with detector_on("tensorrt") as detector, pytest.warns(UserWarning, match="without CUDA graphs") as caught:
        assert_follows_each_input(detector, [1, 1, 1, 2, 2])
    assert len(caught) == 1


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_the_cache_is_saved_last_and_outlives_the_context(detector_on, driver, tmp_path, ending):
    detector = detector_on("rtx")
    assert_follows_each_input(detector, [1, 1, 3])
    assert not {"save Cache", "cuStreamBeginCapture"} & set(driver.calls)
    if ending == "close":
        detector.close()
        detector.close()
        with pytest.raises(frcnn2trt.StageError, match="closed"):
            detector(frames(1))
    del detector
    steps = ["free Context", "save Cache", "free Config", "free Cache", "free Engine", "free Runtime"]
    assert [call for call in driver.calls if " " in call] == steps
    assert driver.calls.index("free Runtime") < driver.calls.index("cuMemFree")
    assert (driver.calls[-1], driver.memory, driver.depth) == ("cuDevicePrimaryCtxRelease", {}, 0)
    assert (tmp_path / "cache").read_bytes() == b"kernels"


def test_a_profile_can_turn_cuda_graphs_off(driver, exported):
    plan = (exported("ranged") / "model.onnx").read_bytes()
    runner = EngineRunner(plan, Backend("tensorrt", runtime_module(driver)), cuda_graphs=False)
    with Detector(runner, frcnn2trt.load(exported("ranged")).contract) as detector:
        assert_follows_each_input(detector, [1, 1])
    assert "cuStreamBeginCapture" not in driver.calls


def test_a_shape_outside_the_profile_is_explained_and_does_no_harm(detector_on):
    with detector_on("rtx", "any") as detector:
        with pytest.raises(frcnn2trt.InputError, match=r"Widen or remove engine\.size"):
            detector.runner({"images": np.zeros((1, 3, 512, 512), "f"), "image_sizes": np.ones((1, 2), "i")})
        assert_follows_each_input(detector, [2])


def test_threads_can_share_one_detector(detector_on):
    given = frames(4)
    with detector_on("tensorrt") as detector, ThreadPoolExecutor(4) as threads:
        expected = detector(given)
        found = list(threads.map(lambda frame: detector([frame])[0], given * 2))
    assert_same_detections(found, expected * 2)


def test_load_runs_the_engine_on_the_device_that_it_is_given(converted, driver, monkeypatch):
    monkeypatch.setattr(loading, "EngineRunner", lambda *_: Mock(gpu=cuda.current_gpu()))
    monkeypatch.setattr(loading, "mismatch", lambda backend: None)
    assert [frcnn2trt.load(converted, device=device).runner.gpu.ordinal for device in (1, None)] == [1, 0]
    with pytest.raises(frcnn2trt.InputError, match="takes no device"):
        frcnn2trt.load(converted, "onnx", device=1)
    (converted / "model.engine").unlink()
    with pytest.raises(frcnn2trt.StageError, match="has no engine"):
        frcnn2trt.load(converted, device=1)


@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("as_floats", [False, True], ids=["bytes", "floats"])
@pytest.mark.parametrize(
    ("variant", "size", "method"),
    [
        ("any", (300, 400), "float"),
        ("any", (301, 433), "pillow"),
        ("any", (97, 133), "pillow"),
        ("any", (301, 433), "opencv"),
        ("camera", SIZE, "float"),
        ("ranged", (90, 120), "pillow"),
    ],
)
def test_a_feed_made_on_the_device_has_the_hosts_pixels(exported, variant, size, method, as_floats, library):
    """CPU tensors stand in for CUDA ones, and NumPy for CuPy."""
    contract = frcnn2trt.load(exported(variant)).contract
    contract = contract.model_copy(update={"resize": contract.resize.model_copy(update={"method": method})})
    (frame,) = frames(1, size)
    frame = frame / np.float32(255) if as_floats else frame
    library = torch if library == "torch" else CupyModule()
    feed = device_feed([GpuFrame(library.asarray(frame), library)], contract, padded_size([size], contract), "bgr")
    expected = make_feed([frame], contract, color="bgr")
    np.testing.assert_allclose(np.asarray(feed.pop("images").owner), expected.pop("images"), atol=1e-5, rtol=0)
    np.testing.assert_equal(feed, expected)


@pytest.mark.parametrize("library", [torch, CupyModule()], ids=["torch", "cupy"])
def test_the_device_resizes_four_channels_as_pillow_does(exported, library):
    """With the same stand-ins."""
    contract = frcnn2trt.load(exported("any")).contract
    resize = contract.resize.model_copy(update={"method": "pillow"})
    contract = contract.model_copy(update={"channels": 4, "resize": resize})
    frame = np.random.default_rng(0).integers(0, 256, (97, 133, 4), np.uint8)
    feed = device_feed([GpuFrame(library.asarray(frame), library)], contract, padded_size([(97, 133)], contract))
    np.testing.assert_allclose(np.asarray(feed["images"].owner), make_feed([frame], contract)["images"], atol=1e-5)


@pytest.fixture
def cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", CupyModule())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(CupyModule, "downloads", 0)


@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize(("variant", "size", "tile"), [("any", (300, 400), False), ("camera", (150, 400), True)])
def test_dlpack_arrays_on_a_device_reach_the_engine_without_the_host(detector_on, driver, variant, size, tile):
    """NumPy stands in for CuPy."""
    (frame,) = frames(1, size)
    with detector_on("rtx", variant) as detector:
        found = list(detector.stream(iter([Exported(frame, on_gpu=True)]), tile=tile))
        assert (CupyModule.downloads, driver.calls.count("cuMemcpyHtoDAsync")) == (0, variant == "any")
        assert_same_detections(found, detector([frame], tile=tile))


@pytest.mark.usefixtures("cupy")
def test_without_an_engine_they_are_downloaded_and_without_a_library_refused(exported, monkeypatch):
    detector = frcnn2trt.load(exported("ranged"), "onnx")
    given = [Exported(frames(1)[0], on_gpu=True)]
    assert_same_detections(detector(given), detector(frames(1)))
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(frcnn2trt.InputError, match="pip install cupy"):
        detector(given)


@pytest.mark.usefixtures("cupy")
def test_a_view_that_torch_cannot_import_goes_to_cupy_or_is_explained(exported, monkeypatch):
    """Host memory stands in for a GPU's, and NumPy for CuPy. torch's refusal of negative strides is its own."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(Exported, "__dlpack__", lambda self, **_: self._array.__dlpack__())
    detector, (frame,) = frcnn2trt.load(exported("ranged"), "onnx", color="bgr"), frames(1)
    given = [Exported(frame[..., ::-1], on_gpu=True)]
    assert_same_detections(detector(given), detector([frame[..., ::-1]]))
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(frcnn2trt.InputError, match=r"torch cannot take it.*contiguous copy"):
        detector(given)

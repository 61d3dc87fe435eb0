"""The engine runner's own logic, on the stand-ins of stand_ins.py. No engine runs here: test_gpu.py does that."""

import gc

import numpy as np
import pytest
import torch
from stand_ins import runtime_module, with_gpu
from support import SIZE, assert_same_detections, example_model, frames, pictures, torchvision_detections

import frcnn2trt
from frcnn2trt.engine.backend import Backend
from frcnn2trt.runtime.detector import Detector
from frcnn2trt.runtime.engine_runner import EngineRunner
from frcnn2trt.runtime.feed import make_feed, padded_size, read_outputs
from frcnn2trt.runtime.tensors import as_frame, device_feed


@pytest.fixture
def driver(monkeypatch):
    yield with_gpu(monkeypatch)
    gc.collect()  # while the stand-in is still in place


@pytest.fixture
def detector_on(driver, exported, tmp_path):
    def make(backend, variant="ranged"):
        plan = (exported(variant) / "model.onnx").read_bytes()
        runner = EngineRunner(plan, Backend(backend, runtime_module(driver)), tmp_path / "cache")
        return Detector(runner, frcnn2trt.load(exported(variant)).contract)

    return make


def assert_follows_each_input(detector, counts):
    for seed, count in enumerate(counts):
        expected = torchvision_detections(example_model(), pictures(count, first_seed=10 * seed))
        assert_same_detections(detector(frames(count, first_seed=10 * seed)), expected)


def test_each_repeated_shape_keeps_its_own_graph(detector_on, driver):
    with detector_on("tensorrt") as detector:
        assert_follows_each_input(detector, [1, 4, 1, 4, 2, 1, 4])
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


def test_a_shape_outside_the_profile_is_explained_and_does_no_harm(detector_on):
    with detector_on("rtx", "any") as detector:
        with pytest.raises(frcnn2trt.InputError, match=r"Widen or remove engine\.size"):
            detector.runner({"images": np.zeros((1, 3, 512, 512), "f"), "image_sizes": np.ones((1, 2), "i")})
        assert_follows_each_input(detector, [2])


@pytest.mark.parametrize(("variant", "size"), [("any", (300, 400)), ("camera", SIZE), ("ranged", (100, 90))])
def test_tensors_on_a_device_reach_the_engine_without_an_upload(detector_on, driver, variant, size):
    """CPU tensors stand in for CUDA ones."""
    with detector_on("rtx", variant) as detector:
        images, contract = pictures(1, size), detector.contract
        feed = device_feed(images, contract, padded_size([size], contract))
        on_host = make_feed([as_frame(images[0])], contract)["images"]
        torch.testing.assert_close(feed["images"].owner, torch.from_numpy(on_host), atol=1e-4, rtol=0)
        found = read_outputs(detector.runner(feed), [size], contract)
        assert (driver.calls.count("cuMemcpyAsync"), driver.calls.count("cuMemcpyHtoDAsync")) == (1, variant == "any")
        assert_same_detections(found, detector(images))

"""What the benchmark reports. No test here depends on how fast anything is."""

import json

import pytest
from support import CONFIG, IMAGES, cli

from frcnn2trt.base.progress import QUIET, Stage
from frcnn2trt.engine.cuda import find_gpu
from frcnn2trt.experiment import gpu_check
from frcnn2trt.experiment.timing import WARM_UP, summarise, time_in_turn

without_a_gpu = pytest.mark.skipif(find_gpu() is not None, reason="needs a machine with no GPU")


def test_the_statistics():
    fast, slow = summarise({"fast": range(1, 102), "slow": [204.0]}, batch=2)
    assert (fast.median_ms, fast.p95_ms, fast.ratios) == (51, 96, {"slow": 0.25})
    assert slow.images_per_second == pytest.approx(2 / 0.204)


def test_contenders_run_in_turn_on_the_same_inputs():
    calls = []
    time_in_turn({name: lambda batch, name=name: calls.append(name + batch) for name in "ab"}, "xy", 1, 2, Stage())
    assert calls == ["ax", "bx", "ay", "by"] * ((WARM_UP + 2) // 2)


@without_a_gpu
def test_the_table_the_json_and_the_profile(copy_of, tmp_path):
    options = ("--images", IMAGES, "--runs", 2, "--profile", "--json", tmp_path / "b.json")
    output = cli("benchmark", CONFIG, "--out", copy_of("ranged"), *options)
    result = json.loads((tmp_path / "b.json").read_text())
    names = ["torchvision eager", "torchvision ONNX", "frcnn2trt ONNX"]
    assert [(each["name"], each["batch"]) for each in result["timings"]] == [
        (name, size) for size in (1, 4) for name in names
    ]
    assert "has no engine" in result["not_run"]["engine"]
    assert result["hardware"]["cpu"] in output
    assert [cost["stage"] for cost in result["profile"]] == [
        "preprocess",
        "backbone",
        "proposals",
        "pooling",
        "box_head",
        "detections",
    ]
    assert [cost["network_ms"] > 0 for cost in result["profile"]] == [False, True, True, False, True, False]
    assert all(cost["nodes"] > 0 for cost in result["profile"])
    assert result["plan"]["kernels"] < sum(cost["nodes"] for cost in result["profile"])


def test_a_batch_outside_the_range_is_refused(tmp_path):
    assert "input.batch, 1 to 4" in cli("benchmark", CONFIG, "--out", tmp_path, "--batch", 8, status=2)


@without_a_gpu
def test_gpu_check_fails_without_a_gpu(tmp_path):
    assert "needs an NVIDIA GPU" in cli("gpu-check", CONFIG, "--images", IMAGES, "--out", tmp_path, status=1)


@without_a_gpu
@pytest.mark.filterwarnings("ignore:Checking")
def test_a_check_whose_engine_did_not_run_is_reported_as_failed(tmp_path):
    checks = gpu_check.run_checks(
        CONFIG, ["input.batch=1"], IMAGES, tmp_path, QUIET, ["fp16-camera", "fp16-efficientnms"]
    )
    assert [check.outcome for check in checks] == ["skipped", "FAILED", "skipped"]
    checks[2].timings = {each.name: each for each in summarise({"engine": [2.0], "torchvision CUDA": [9.0]}, 1)}
    report = gpu_check.render_checks(checks, CONFIG.name)
    assert "no engine ran" in report
    assert "| TensorRT-RTX | fp16-efficientnms | skipped |  |  | 2.00 (2.00) |  |  | 9.00 (9.00) | 4.5× |" in report

"""torchvision's four models at full size. Their weights are untrained, because tests download nothing."""

import math
import shutil
import sys

import onnx
import pytest
import torch
import torchvision
from peak_memory import run_measured
from support import IMAGES, ROOT, assert_same_detections, declared_shapes, enliven, torchvision_detections

import frcnn2trt
from frcnn2trt.spec.config import STOCK_ARCHITECTURES

pytestmark = pytest.mark.slow


def untrained(name):
    torch.manual_seed(0)
    return enliven(torchvision.models.get_model(name, weights_backbone=None))


@pytest.mark.parametrize("batch", ["2", "{min: 1, opt: 1, max: 8}"], ids=["fixed", "ranged"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", STOCK_ARCHITECTURES)
def test_it_becomes_an_engine_within_6_gb(tmp_path, name, precision, batch):
    torch.save(untrained(name).state_dict(), tmp_path / "weights.pth")
    overrides = [f"model.weights={tmp_path / 'weights.pth'}", f"precision={precision}", f"input.batch={batch}"]
    options = [ROOT / "configs" / f"{name}.yaml", "--out", tmp_path, *(f"--set={each}" for each in overrides)]
    (tmp_path / "images").mkdir()
    for image in sorted(IMAGES.iterdir())[:2]:
        shutil.copy(image, tmp_path / "images")
    command = [sys.executable, "-m", "frcnn2trt", "convert", *options, "--images", tmp_path / "images"]
    status, output, peak = run_measured(*command)
    assert "2 images, 200 torchvision detections" in output
    # Untrained scores are too close together for FP16 to keep their order, so only FP32's verdict means anything.
    excused = precision == "fp16" and "FAILED: 2 images" in output
    assert status == (1 if excused else 0), output
    assert peak < 6
    assert declared_shapes(tmp_path / "model.onnx")["images"][1:] == [3, 720, 1280]
    assert (tmp_path / "model.engine").stat().st_size > 1e7


def test_batch_32_stays_within_tensorrts_tensor_size(tmp_path):
    overrides = ["model.weights=random", "input.batch=32"]
    config = frcnn2trt.load_config(ROOT / "configs" / "fasterrcnn_resnet50_fpn.yaml", overrides)
    with pytest.warns(UserWarning, match="random"):
        frcnn2trt.export_config(config, tmp_path)
    assert frcnn2trt.build_engine(tmp_path / "model.onnx").manifest.engine
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "model.onnx")).graph
    sizes = [math.prod(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in graph.value_info]
    assert 2**28 < max(sizes) < 2**31


def test_the_export_line_of_torchvisions_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = untrained("fasterrcnn_resnet50_fpn")
    x = [torch.rand(3, 300, 400), torch.rand(3, 500, 400)]
    frcnn2trt.export(model, x, "faster_rcnn.onnx")

    assert [path.name for path in tmp_path.iterdir()] == ["faster_rcnn.onnx"]
    assert frcnn2trt.build_engine("faster_rcnn.onnx").manifest.engine
    assert_same_detections(frcnn2trt.load("faster_rcnn.onnx")(x), torchvision_detections(model, x))

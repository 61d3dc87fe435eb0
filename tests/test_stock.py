"""torchvision's own models at full size. Their weights are untrained, because tests download nothing."""

import json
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
from frcnn2trt.base.progress import QUIET
from frcnn2trt.measure.plan import plan_of
from frcnn2trt.spec.architectures import STOCK_DETECTORS, STOCK_WITH_HEADS

pytestmark = pytest.mark.slow


def untrained(name):
    torch.manual_seed(0)
    model = enliven(torchvision.models.get_model(name, weights_backbone=None))
    # Deltas as small as trained ones. All untrained boxes are alike, so with large ones rounding the weights moves
    # them one way, in torchvision too.
    model.roi_heads.box_predictor.bbox_pred.weight.data *= 0.1
    return model


RANGED = "{min: 1, opt: 1, max: 8}"
# Untrained scores lie too close together for FP16 to keep their order, so other boxes win. No other failure is allowed.
TIPPED_BY_ROUNDING = {"unmatched", "class"}


def assert_becomes_an_engine(folder, name, precision, batch, gigabytes):
    torch.save(untrained(name).state_dict(), folder / "weights.pth")
    overrides = [f"model.weights={folder / 'weights.pth'}", f"precision={precision}", f"input.batch={batch}"]
    options = [ROOT / "configs" / f"{name}.yaml", "--out", folder, *(f"--set={each}" for each in overrides)]
    (folder / "images").mkdir()
    for image in sorted(IMAGES.iterdir())[: 2 if precision == "fp32" else 1]:
        shutil.copy(image, folder / "images")
    reported = ["--images", folder / "images", "--json", folder / "report.json"]
    status, output, peak = run_measured(sys.executable, "-m", "frcnn2trt", "convert", *options, *reported)
    report = json.loads((folder / "report.json").read_text())
    kinds = {failure["kind"] for failure in report["failure_details"]}
    assert kinds <= (TIPPED_BY_ROUNDING if precision == "fp16" else set()), output
    assert (status, report["reference_detections"]) == (bool(kinds), 100 * report["images"])
    assert report["artefacts"]["onnx"]["matched"] > 50 * report["images"]
    assert peak < gigabytes
    assert declared_shapes(folder / "model.onnx")["images"][1:] == [3, 720, 1280]
    assert (folder / "model.engine").stat().st_size > 1e7


@pytest.mark.parametrize(("precision", "batch"), [("fp32", "2"), ("fp16", RANGED)], ids=["fp32-fixed", "fp16-ranged"])
@pytest.mark.parametrize("name", STOCK_DETECTORS)
def test_it_becomes_an_engine_within_6_gb(tmp_path, name, precision, batch):
    assert_becomes_an_engine(tmp_path, name, precision, batch, 6)


@pytest.mark.parametrize("name", STOCK_WITH_HEADS)
def test_with_a_head_it_becomes_an_engine_within_8_gb(tmp_path, name):
    assert_becomes_an_engine(tmp_path, name, "fp16", RANGED, 8)


def test_resnet_50s_plan_stays_lean(tmp_path):
    overrides = ["model.weights=random", "input.size=[800, 1333]"]
    frcnn2trt.export_config(
        frcnn2trt.load_config(ROOT / "configs" / "fasterrcnn_resnet50_fpn.yaml", overrides), tmp_path
    )
    plan = plan_of(onnx.load(tmp_path / "model.onnx"), QUIET)
    assert (plan.megabytes <= 2100, plan.kernels <= 185) == (True, True)
    assert sum(each.network_megabytes for each in plan.stages) >= 0.9 * plan.megabytes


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

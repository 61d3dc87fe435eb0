"""Acceptance on a trained detector and real images, which are kept outside the repository."""

import json

import pytest
from PIL import Image
from support import BCCD, assert_same_detections, cli, needs_bccd, read_tensor, torchvision_detections

import frcnn2trt
from frcnn2trt.data.images import find_images
from frcnn2trt.model.build import build_model

CONFIG, IMAGES = BCCD / "config.yaml", BCCD / "images"

pytestmark = [pytest.mark.slow, needs_bccd]


def convert(tmp_path, *overrides):
    converted = frcnn2trt.convert(frcnn2trt.load_config(CONFIG, overrides), tmp_path, images=IMAGES)
    assert converted.report.passed, converted.report.failures
    assert (tmp_path / "model.engine").exists()
    assert converted.report.reference_detections == pytest.approx(2789, abs=1)  # one sits on a threshold
    return converted.report.artefacts["onnx"]


def accuracy(tmp_path, *overrides):
    config = frcnn2trt.load_config(CONFIG, overrides)
    frcnn2trt.export_config(config, tmp_path)
    assert frcnn2trt.build_engine(config, tmp_path).manifest.engine
    report = frcnn2trt.verify_config(config, tmp_path, images=IMAGES, annotations=BCCD / "annotations.json")
    assert report.passed, report.failures
    return report.accuracy["torchvision"].map, report.accuracy["onnx"].map


def test_fp32(tmp_path):
    tally = convert(tmp_path)
    assert tally.matched >= 0.998 * 2789
    assert tally.worst_box_error <= 0.01
    assert tally.worst_score_error <= 1e-4


def test_fp16(tmp_path):
    assert convert(tmp_path, "precision=fp16").matched >= 0.98 * 2789


def test_both_sides_have_the_same_map_in_fp32(tmp_path):
    assert [round(value, 3) for value in accuracy(tmp_path)] == [0.573, 0.573]


def test_int8_loses_at_most_half_a_point(tmp_path):
    theirs, ours = accuracy(tmp_path, "precision=int8", "calibration.images=calibration")
    assert theirs - ours <= 0.005


def test_a_config_from_init_needs_only_its_anchors_and_sizes_corrected(tmp_path):
    config = tmp_path / "bccd.yaml"
    cli("init", BCCD / "detector.pth", "--out", config)
    text = config.read_text().replace("[[32], [64], [128], [256], [512]]", "[[16], [32], [64], [128], [256]]")
    config.write_text(text.replace("min_size: 800", "min_size: 300").replace("max_size: 1333", "max_size: 500"))
    assert "factory" not in config.read_text()
    cli("export", config, "--out", tmp_path)
    cli("verify", config, "--out", tmp_path, "--images", IMAGES, "--json", tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["artefacts"]["onnx"]["matched"] >= 0.998 * 2789


def test_any_size_on_crops_and_rotations_alone_and_mixed(tmp_path):
    folder = tmp_path / "crops"
    folder.mkdir()
    crops = [(0, 0, 640, 480), (50, 20, 589, 400), (200, 0, 480, 480), (0, 100, 640, 330), (100, 60, 433, 393)]
    for index, path in enumerate(find_images(IMAGES).paths[:10]):
        Image.open(path).crop(crops[index % 5]).rotate(90 * index, expand=True).save(folder / f"{index}.png")
    config = frcnn2trt.load_config(CONFIG, ["input.size=any"])
    converted = frcnn2trt.convert(config, tmp_path / "out", images=folder)
    assert converted.manifest.engine
    assert converted.report.passed, converted.report.failures

    images = [read_tensor(path) for path in find_images(folder).paths]
    detector, model = frcnn2trt.load(tmp_path / "out"), build_model(config.model).model
    for batch in (images[:1], images[1:2], images[2:3], images[4:]):
        assert_same_detections(detector(batch), torchvision_detections(model, batch))

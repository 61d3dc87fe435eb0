"""The DeepStream folder, against NVIDIA's sources. DeepStream itself is not run."""

import configparser

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from support import (
    IMAGES,
    assert_same_detections,
    cli,
    example_model,
    frames,
    frameworks_detections,
    sample_images,
    torchvision_detections,
)
from wrong_graphs import rewire

from frcnn2trt.artefact.onnx_file import read_contract
from frcnn2trt.base.templates import render
from frcnn2trt.serve.deepstream import for_the_parser

# From gstnvinfer_property_parser.h, and the EfficientDet config of NVIDIA-AI-IOT/deepstream_tao_apps.
KNOWN_KEYS = {
    "property": {
        *(
            "gie-unique-id",
            "process-mode",
            "network-type",
            "batch-size",
            "model-engine-file",
        ),
        *(
            "infer-dims",
            "net-scale-factor",
            "model-color-format",
            "maintain-aspect-ratio",
            "scaling-filter",
            "cluster-mode",
        ),
        *("custom-lib-path", "parse-bbox-func-name", "output-blob-names", "num-detected-classes", "labelfile-path"),
        "output-tensor-meta",
    },
    "class-attrs-all": {"pre-cluster-threshold"},
}


def as_the_parser_reads(buffers, class_count):
    """One frame's raw memory, read by the names, types and order in NvDsInferParseCustomEfficientDetTAO."""
    assert len(buffers) == 4
    count = np.frombuffer(buffers["num_detections"], np.int32)[0]
    top, left, bottom, right = np.frombuffer(buffers["detection_boxes"], np.float32).reshape(-1, 4)[:count].T
    labels = np.frombuffer(buffers["detection_classes"], np.int32)[:count].copy()
    assert (labels < class_count).all()  # it stops at the first that is not
    scores = np.frombuffer(buffers["detection_scores"], np.float32)[:count].copy()
    return {"boxes": np.stack([left, top, right, bottom], axis=1), "labels": labels, "scores": scores}


def as_nvinfer_runs(folder, rgb_frames):
    config = configparser.ConfigParser()
    config.read(folder / "nvinfer.txt")
    given = config["property"]
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [each.name for each in session.get_outputs()]
    assert names == given["output-blob-names"].split(";")
    assert given["model-color-format"] == "0"  # RGB
    images = np.stack(rgb_frames).transpose(0, 3, 1, 2) * np.float32(given["net-scale-factor"])
    return [
        as_the_parser_reads(
            {name: values.tobytes() for name, values in zip(names, outputs, strict=True)},
            int(given["num-detected-classes"]),
        )
        for outputs in zip(*session.run(None, {"images": images}), strict=True)
    ]


def test_the_config_and_the_graph_give_torchvisions_detections(exported, tmp_path):
    cli("package", exported("ranged"), "--deepstream", tmp_path)
    config = configparser.ConfigParser()
    config.read(tmp_path / "nvinfer.txt")
    assert {section: set(config[section]) for section in config.sections()} == KNOWN_KEYS
    given = config["property"]
    assert given["maintain-aspect-ratio"] == "1"
    assert (given["infer-dims"], given["model-color-format"], given["batch-size"]) == ("3;192;256", "0", "4")
    text = (tmp_path / "nvinfer.txt").read_text()
    assert f"--onnx=model.onnx --saveEngine={given['model-engine-file']} --stronglyTyped --noTF32" in text
    assert "make CUDA_VER=" in text
    assert (tmp_path / given["labelfile-path"]).read_text().splitlines()[2] == "square"

    found = as_nvinfer_runs(tmp_path, frames(2))
    assert_same_detections(found, torchvision_detections(example_model(), sample_images(2)))
    assert "built an engine" in cli("inspect", tmp_path / "model.onnx")


def test_a_budget_that_ran_out_is_the_second_value_of_the_count(exported):
    model = onnx.load(exported("ranged") / "model.onnx")
    rewire(model, "det_exact", [("Mul", np.array([[0], [1]], np.int32), {})])  # as if it ran out on the first image
    session = onnxruntime.InferenceSession(for_the_parser(model).SerializeToString())
    (counts,) = session.run(["num_detections"], {"images": np.stack(sample_images(2))})
    expected = torchvision_detections(example_model(), sample_images(2))
    assert counts.tolist() == [[len(each["boxes"]), exact] for exact, each in enumerate(expected)]
    assert session.get_outputs()[0].shape[1] == 2


def test_frames_are_stretched_only_for_a_user_who_stretches(exported):
    contract = read_contract(onnx.load(exported("ranged") / "model.onnx")).with_stretch()
    assert "\nmaintain-aspect-ratio=0\n" in render("serve/nvinfer.txt.j2", contract=contract, outputs=[], trtexec="")


@pytest.mark.slow
def test_an_imported_model_keeps_its_labels_and_gives_its_frameworks_detections(exported, tmp_path):
    cli("package", exported("detectron2"), "--deepstream", tmp_path)
    assert (tmp_path / "labels.txt").read_text() == "circle\nsquare\ntriangle\n"
    assert "background" not in (tmp_path / "nvinfer.txt").read_text()
    found = as_nvinfer_runs(tmp_path, [np.array(Image.open(IMAGES / f"shapes_{number}.jpg")) for number in (1, 2, 3)])
    assert_same_detections(found, [frameworks_detections("detectron2", number) for number in (1, 2, 3)])
    assert {label for each in found for label in each["labels"]} == {0, 1, 2}


def test_other_outputs_are_dropped_aloud_and_nothing_is_replaced_unasked(exported, tmp_path):
    command = ("package", exported("detectron2"), "--deepstream", tmp_path)
    assert "lacks det_masks, det_keypoints" in cli(*command)
    assert "--force" in cli(*command, status=2)


@pytest.mark.parametrize("variant", ["any", "camera"])
def test_inputs_that_deepstream_cannot_feed_are_refused(exported, tmp_path, variant):
    assert "planar floats of one size" in cli("package", exported(variant), "--deepstream", tmp_path, status=2)


def test_an_engine_of_another_graph_is_never_left_in_service(exported, tmp_path):
    plan, command = tmp_path / "model.plan", ("--deepstream", tmp_path, "--force")
    cli("package", exported("ranged"), *command)
    plan.write_text("first")
    cli("package", exported("ranged"), *command)
    assert plan.read_text() == "first"
    assert "Build it again" in cli("package", exported("detectron2"), *command)
    plan.write_text("second")
    cli("package", exported("ranged"), *command)
    assert [path.read_text() for path in sorted(tmp_path.glob("*.plan"))] == ["first", "second"]
    assert not plan.exists()

"""`verify --expected`: files as people write them pass with the right config, and no file passes with a wrong one."""

import functools
import json
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image
from predictions import rounded, rows_of, saved
from pycocotools import mask as rle
from support import ANNOTATIONS, CONFIG, IMAGES, cli, config_of, example_model, kinds_of, model_of
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms.functional import to_tensor

import frcnn2trt
from frcnn2trt.data import results

IMAGE_IDS = {image["file_name"]: image["id"] for image in json.loads(ANNOTATIONS.read_text())["images"]}


@functools.cache
def own_rows():
    return rows_of(example_model())


@functools.cache
def rows_with_heads():
    return rows_of(model_of("heads"))


def changed(rows, key, change):
    return [row | {key: change(row[key])} for row in rows]


def by_id(rows, image_id):
    return [
        {key: row[key] for key in row if key != "file_name"} | {"image_id": image_id(row["file_name"])} for row in rows
    ]


def from_another_decoder(path):
    """Blocky colour planes, as nvJPEG and libjpeg's fast path give them."""
    planes = np.array(Image.open(path).convert("YCbCr"))
    planes[..., 1:] = planes[::2, ::2, 1:].repeat(2, axis=0).repeat(2, axis=1)
    return to_tensor(cv2.cvtColor(planes[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB))


@pytest.fixture
def verified(exported, tmp_path):
    def report_on(rows, variant="ranged", **checks):
        file = saved(rows, tmp_path)
        return frcnn2trt.verify_config(config_of(variant), exported(variant), images=IMAGES, expected=file, **checks)

    return report_on


HABITS = {
    "as it is": (own_rows, None),
    "rounded": (lambda: rounded(own_rows()), "boxes rounded to 0.1, scores rounded to 0.001"),
    "whole pixels": (lambda: changed(own_rows(), "bbox", lambda box: [int(each) for each in box]), "rounded to 1"),
    "cut at a half": (lambda: [row for row in own_rows() if row["score"] >= 0.5], "no score below"),
    "ids that are the files' names": (lambda: by_id(own_rows(), lambda name: name.removesuffix(".jpg")), None),
    "Windows paths": (lambda: changed(own_rows(), "file_name", lambda name: f"C:\\val\\{name}"), None),
    "labels from 0": (lambda: changed(own_rows(), "category_id", lambda label: label - 1), "as ours minus one"),
    "labels from 2": (lambda: changed(own_rows(), "category_id", lambda label: label + 1), "as ours plus one"),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_file_as_people_write_it_passes_and_what_was_inferred_is_said(verified, habit):
    rows, inferred = HABITS[habit]
    report = verified(rows())
    assert report.failures == []
    assert report.conclusion().endswith("it matches your predictions.")
    assert report.expected.is_exact
    assert inferred is None or inferred in " ".join(report.facts())


@pytest.mark.parametrize("variant", ["ranged", pytest.param("fp16", marks=pytest.mark.slow)])
def test_another_jpeg_decoder_passes_with_a_caveat(verified, variant):
    report = verified(rounded(rows_of(example_model(), read=from_another_decoder), 2), variant)
    assert report.failures == []
    assert any("not exact" in caveat for caveat in report.caveats)


def test_an_image_with_no_rows_is_taken_to_be_empty(exported, tmp_path):
    images = shutil.copytree(IMAGES, tmp_path / "images")
    Image.new("RGB", (256, 192)).save(images / "blank.png")
    command = ("verify", exported("ranged"), "--images", images, "--expected")
    assert "no rows for 1 image, taken to be empty" in cli(*command, saved(own_rows(), tmp_path))
    lacking = [row for row in own_rows() if row["file_name"] != "shapes_2.jpg"]
    assert "no rows for shapes_2.jpg, where the model is sure" in cli(*command, saved(lacking, tmp_path), status=1)


def test_a_datasets_ids_are_mapped_only_with_its_annotations(verified, tmp_path):
    data = json.loads(ANNOTATIONS.read_text())
    data["categories"] = changed(data["categories"], "id", lambda each: 10 * each)
    data["annotations"] = changed(data["annotations"], "category_id", lambda each: 10 * each)
    rows = changed(own_rows(), "category_id", lambda label: 10 * label)
    with pytest.raises(frcnn2trt.InputError, match="pass its --annotations"):
        verified(rows)
    report = verified(by_id(rows, IMAGE_IDS.get), annotations=saved(data, tmp_path, "coco.json"))
    assert report.failures == []
    assert any("as category ids of coco.json" in fact for fact in report.facts())


def test_swapped_classes_fail(verified):
    report = verified(changed(own_rows(), "category_id", {1: 2, 2: 1, 3: 3}.get))
    assert kinds_of(report) == {"expected"}
    assert "its circle is our square" in " ".join(report.failures)


OTHER_SYSTEMS = {
    "a size one pixel larger": ({"min_size": 161}, "min_size: 161"),
    "another size": ({"min_size": 192}, "fit model.resize: false"),
    "another mean": ({"image_mean": [0.45] * 3}, "image_mean"),
    "no normalisation": ({"image_mean": [0.0] * 3, "image_std": [1.0] * 3}, "image_mean: [0.0, 0.0, 0.0]"),
    "another NMS threshold": ({"box_nms_thresh": 0.8}, "box_nms_thresh is 0.8"),
    "a shorter list": ({"box_detections_per_img": 3}, "box_detections_per_img: 3"),
    "a lower threshold": ({"box_score_thresh": 0.001}, "Lower model.options.box_score_thresh"),
    "one pooled level": ({"box_roi_pool": MultiScaleRoIAlign(["0"], 7, 2)}, "pooled_levels: [0]"),
}


SEARCHED_LONGER = ("a size one pixel larger", "another mean")


@pytest.mark.parametrize(
    "system",
    [pytest.param(each, marks=pytest.mark.slow) if each in SEARCHED_LONGER else each for each in OTHER_SYSTEMS],
)
def test_a_config_that_is_not_the_users_system_fails_with_the_likely_setting(verified, system):
    options, setting = OTHER_SYSTEMS[system]
    report = verified(rounded(rows_of(example_model(**options)), 2))
    assert kinds_of(report) == {"expected"}
    assert setting in " ".join(report.failures)


@pytest.mark.slow
@pytest.mark.parametrize("system", ["a size one pixel larger", "a far mean", "one pooled level"])
def test_a_decoders_noise_does_not_hide_a_wrong_setting(verified, system):
    """A mean of 0.45 moves this model's boxes less than the decoder does, so only an exact file shows that."""
    options = {"image_mean": [0.35] * 3} if system == "a far mean" else OTHER_SYSTEMS[system][0]
    rows = rows_of(example_model(**options), read=from_another_decoder)
    assert kinds_of(verified(rounded(rows))) == {"expected"}


def as_polygons(segmentation):
    contours, _ = cv2.findContours(rle.decode(segmentation), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [each.ravel().tolist() for each in contours]


def shifted(segmentation):
    encoded = rle.encode(np.asfortranarray(np.roll(rle.decode(segmentation), 3, axis=1)))
    return encoded | {"counts": encoded["counts"].decode()}


@pytest.mark.parametrize(
    ("key", "change", "fault"),
    [
        ("segmentation", lambda each: each, None),
        ("segmentation", as_polygons, None),
        ("segmentation", shifted, "masks are outside"),
        ("keypoints", lambda each: each[3:] + each[:3], "keypoints are outside"),
    ],
    ids=["rle", "polygons", "masks shifted", "keypoints exchanged"],
)
def test_masks_and_keypoints_are_judged_too(verified, key, change, fault):
    report = verified(changed(rows_with_heads(), key, change), "heads")
    assert set(report.expected.sides["onnx"].parts) == {"masks", "keypoints"}
    assert (report.failures == []) if fault is None else (fault in report.failures[0])


def corners(box):
    return [box[0], box[1], box[0] + box[2], box[1] + box[3]]


BAD_FILES = {
    "no bytes": (lambda: "", "empty, cut short"),
    "no rows": (lambda: "[]", "lists no detections"),
    "cut short": (lambda: json.dumps(own_rows())[:500], "cut short"),
    "NaN": (lambda: json.dumps(changed(own_rows(), "score", lambda _: float("nan"))), "row 1"),
    "another dataset's": (
        lambda: json.dumps(changed(own_rows(), "file_name", "x{}".format)),
        "no row for any of these",
    ),
    "annotations": (ANNOTATIONS.read_text, "go with --annotations"),
    "corners": (lambda: json.dumps(changed(own_rows(), "bbox", corners)), "look like x1, y1, x2, y2"),
    "0..1": (lambda: json.dumps(changed(own_rows(), "bbox", lambda box: [v / 256 for v in box])), "within 0..1"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_explained_and_changes_nothing(tmp_path, kind):
    text, message = BAD_FILES[kind]
    (tmp_path / "bad.json").write_text(text())
    options = ("--images", IMAGES, "--expected", tmp_path / "bad.json")
    assert message in cli("convert", CONFIG, "--out", tmp_path / "out", *options, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["bad.json"]


def test_a_huge_file_is_refused_before_it_is_read(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(500_000_000)
    assert results.MAX_RESULTS_BYTES < 500_000_000
    output = cli("verify", CONFIG, "--images", IMAGES, "--expected", tmp_path / "huge.json", status=2)
    assert "over the limit of 200.0 MB" in output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved(exported, tmp_path, encoding):
    (tmp_path / "r.json").write_text(json.dumps(own_rows(), indent=1), encoding=encoding, newline="\r\n")
    assert frcnn2trt.verify_folder(exported("ranged"), IMAGES, expected=tmp_path / "r.json").passed


def test_what_predict_writes_is_accepted_and_called_what_it_is(exported, tmp_path):
    cli("predict", exported("heads"), IMAGES, "--out", tmp_path / "drawn", "--json", tmp_path / "r.json")
    output = cli("verify", exported("heads"), "--images", IMAGES, "--expected", tmp_path / "r.json")
    assert "looks written by `frcnn2trt predict`" in output


def test_each_proof_is_named_and_a_rebuilt_model_gets_the_command_that_proves_more(exported, tmp_path):
    assert "passed: it matches your own code." in cli("verify", CONFIG, "--out", exported("ranged"), "--images", IMAGES)
    config = CONFIG.parent.parent / "mmdetection" / "shapes.yaml"
    folder = exported("mmdetection")
    output = cli("verify", config, "--out", folder, "--images", IMAGES, "--report", tmp_path / "r.html")
    for text in (output, (tmp_path / "r.html").read_text()):
        assert "only against a model rebuilt from the weights" in text
        assert f"frcnn2trt verify {config} --images {IMAGES} --expected RESULTS.json --out {folder}" in text
    assert json.loads((folder / "verdict.json").read_text())["proof"] == "rebuilt"

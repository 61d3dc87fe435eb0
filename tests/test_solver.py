"""`init --expected` finds the settings that made a results file, and says so when it cannot."""

import re
import shutil

import pytest
import torch
from PIL import Image
from predictions import rounded, rows_of, saved
from support import (
    BCCD,
    EXAMPLE,
    IMAGES,
    assert_same_detections,
    cli,
    example_model,
    frames,
    needs_bccd,
    read_tensor,
    sample_images,
    torchvision_detections,
)
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms.functional import normalize

import frcnn2trt
from frcnn2trt.model.build import build_model

FIRST_IMAGE = min(IMAGES.iterdir()).name
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def solved(tmp_path, rows, images=IMAGES):
    """What init printed, and the model of the config that it wrote."""
    words = ["--factory", f"{EXAMPLE / 'model.py'}:build", "--images", images, "--expected", saved(rows, tmp_path)]
    output = cli("init", EXAMPLE / "weights.pth", *words, "--out", tmp_path / "m.yaml")
    return output, build_model(frcnn2trt.load_config(tmp_path / "m.yaml").model).model


def unresized():
    model = example_model(image_mean=[0.0] * 3, image_std=[1.0] * 3)
    model.transform.resize = lambda image, target: (image, target)
    return model


def behind(loader, **options):
    model = example_model(**options)
    return lambda images: model([loader(each) for each in images])


def anchors(sizes, ratios):
    return AnchorGenerator(tuple((each,) for each in sizes), (ratios,) * 3)


SYSTEMS = {
    "odd size, mean and NMS": lambda: example_model(min_size=173, image_mean=[0.45] * 3, box_nms_thresh=0.7),
    "no resizing or normalising": unresized,
    "normalised twice": lambda: behind(lambda image: normalize(image, MEAN, STD), min_size=192),
    "blue first": lambda: behind(lambda image: image.flip(0)),
    "one pooled level": lambda: example_model(box_roi_pool=MultiScaleRoIAlign(["0"], 7, 2)),
    "threshold and count": lambda: example_model(box_score_thresh=0.001, box_detections_per_img=4),
    "other anchors": lambda: example_model(rpn_anchor_generator=anchors((20, 48, 96), (0.5, 1.0, 1.5))),
    "max_size binds": lambda: example_model(min_size=400, max_size=230),
    "square": lambda: example_model(fixed_size=(224, 224)),
}
QUICK = ("no resizing or normalising", "normalised twice", "one pooled level", "threshold and count")


@pytest.mark.parametrize(
    "name", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in SYSTEMS]
)
def test_the_solved_config_gives_the_users_detections_on_other_images(tmp_path, name):
    theirs = SYSTEMS[name]()
    output, ours = solved(tmp_path, rounded(rows_of(theirs), 2, 4))
    assert "# solved" in output
    assert "# estimated" not in output
    for image in sample_images(4, first_seed=50):
        assert_same_detections(torchvision_detections(ours, [image]), torchvision_detections(theirs, [image]))


@pytest.mark.slow
def test_a_long_image_shows_max_size(tmp_path):
    images = shutil.copytree(IMAGES, tmp_path / "images")
    for path in sorted(images.iterdir())[6:]:
        path.unlink()
    Image.fromarray(frames(1, (192, 400))[0]).save(images / "long.png")
    output, ours = solved(tmp_path, rows_of(example_model(min_size=180, max_size=300), images), images)
    assert (ours.transform.min_size, ours.transform.max_size) == ((180,), 300)
    assert "max_size: 300  # solved" in output


def test_what_cannot_be_reproduced_is_said_with_how_near_it_came(tmp_path):
    mirrored = [row for row in rows_of(behind(lambda image: image.flip(1))) if row["file_name"] == FIRST_IMAGE]
    output, _ = solved(tmp_path, mirrored)
    assert re.search(r"No settings that were tried reproduce the file. With the nearest, \d+% of", output)
    assert "# solved" not in output


@pytest.mark.slow
@needs_bccd
def test_bccd_with_unusual_values_from_eight_images(tmp_path):
    options = "model.options={min_size: 410, max_size: 700, image_mean: [0.45, 0.45, 0.45], box_nms_thresh: 0.4}"
    theirs = build_model(frcnn2trt.load_config(BCCD / "config.yaml", [options]).model).model
    (tmp_path / "images").mkdir()
    for path in sorted((BCCD / "calibration").iterdir())[:8]:
        shutil.copy(path, tmp_path / "images")
    results = saved(rounded(rows_of(theirs, tmp_path / "images")), tmp_path)
    frcnn2trt.init(BCCD / "detector.pth", tmp_path / "m.yaml", images=tmp_path / "images", expected=results)
    ours = build_model(frcnn2trt.load_config(tmp_path / "m.yaml").model).model
    with torch.no_grad():
        for path in sorted((BCCD / "images").iterdir())[:4]:
            assert_same_detections(ours([read_tensor(path)]), theirs([read_tensor(path)]))

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import IMAGES, cli, example_model, read_tensor, torchvision_detections

from frcnn2trt.data.samples import draw_shapes


def test_pictures_and_results_are_in_each_images_own_pixels(exported, tmp_path):
    (tmp_path / "in").mkdir()
    for name, size in (("a.png", (400, 300)), ("a.bmp", (200, 500))):
        draw_shapes(3, *size)[0].save(tmp_path / "in" / name)
    assert "ONNX Runtime" in cli("predict", exported("any"), tmp_path / "in", "--out", tmp_path / "out")
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    for name in ("a.bmp", "a.png"):
        (expected,) = torchvision_detections(example_model(), [read_tensor(tmp_path / "in" / name)])
        best = next(record for record in results if record["file_name"] == name)
        x1, y1, x2, y2 = expected["boxes"][0].tolist()
        assert best["bbox"] == pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=0.01)
        assert best["category_id"] == expected["labels"][0]
        drawn, original = (
            np.asarray(Image.open(path), dtype=int)
            for path in (tmp_path / "out" / f"{name}.jpg", tmp_path / "in" / name)
        )
        assert abs(drawn - original)[int(y1) : int(y2), int(x1) + 1].mean() > 20


def test_it_never_draws_over_its_inputs(exported, tmp_path):
    folder = shutil.copytree(IMAGES, tmp_path / "images")
    assert "would replace them" in cli("predict", exported("ranged"), folder, "--out", folder, status=2)
    assert (folder / "shapes_1.jpg").read_bytes() == (IMAGES / "shapes_1.jpg").read_bytes()

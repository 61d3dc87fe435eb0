"""Libraries that wrap torchvision's detector. Their real packages write the checkpoints and the predictions."""

import site
import subprocess
import venv
from pathlib import Path

import pytest
import torch
import torchvision
from support import IMAGES, cli, enliven
from torchvision.models.detection import FasterRCNN, FasterRCNN_ResNet50_FPN_Weights
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import frcnn2trt

IMAGE = IMAGES / "shapes_1.jpg"
WRITE_RESULTS = """
rows = [
    {"file_name": Path(image).name, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
    for label, (x1, y1, x2, y2), score in zip(labels, boxes.tolist(), scores.tolist())
]
Path("results.json").write_text(json.dumps(rows))
"""
TORCHGEO = """
import lightning
from torchgeo.trainers import ObjectDetectionTask

task = ObjectDetectionTask(model="faster-rcnn", backbone="resnet18", in_channels=3, num_classes=3).eval()
task.model.load_state_dict(torch.load("state.pth"))
trainer = lightning.Trainer(logger=False)
trainer.strategy.connect(task)
trainer.save_checkpoint("model.ckpt")
with torch.no_grad():
    (found,) = task.predict_step({"image": torchvision.transforms.functional.to_tensor(Image.open(image))[None]}, 0)
labels, boxes, scores = found["labels"].tolist(), found["boxes"], found["scores"]
"""
DETECTO = """
from detecto import core, utils

torch.hub.set_dir("hub")
model = core.Model.load("state.pth", ["cat", "dog"])
model.save("model.pth")
names, boxes, scores = model.predict(utils.read_image(image))
labels = [{"cat": 1, "dog": 2}[name] for name in names]
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Of an environment that adds both libraries to this one's packages."""
    folder = tmp_path_factory.mktemp("libraries")
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text("\n".join(site.getsitepackages()))
    pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "torchgeo==0.8.1"], check=True)
    subprocess.run([*pip, "--no-deps", "detecto==1.2.2"], check=True)  # it asks for an OpenCV that needs a display
    return folder / "bin" / "python"


def run_library(python, code):
    start = (
        "import json, sys, torch, torchvision\nfrom pathlib import Path\nfrom PIL import Image\nimage = sys.argv[1]\n"
    )
    subprocess.run([python, "-c", start + code + WRITE_RESULTS, IMAGE], check=True)


def assert_gives_their_detections():
    cli("export", "model.yaml")
    report = frcnn2trt.verify_config("model.yaml", images=IMAGE, expected="results.json")
    assert report.failures == []
    assert report.expected.is_exact
    assert report.expected.sides["onnx"].matched >= 20


def test_torchgeos_checkpoint_gives_its_detections_with_no_editing(python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d)
    torch.save(enliven(FasterRCNN(backbone, 3)).state_dict(), "state.pth")
    run_library(python, TORCHGEO)
    assert "resize: false  # read" in cli("init", "model.ckpt")
    assert_gives_their_detections()


def test_detectos_file_gives_its_detections_with_no_editing(python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build = torchvision.models.detection.fasterrcnn_resnet50_fpn
    # detecto starts from COCO's weights, and then replaces every one. These stand where torch would download them.
    downloaded = Path("hub/checkpoints", Path(FasterRCNN_ResNet50_FPN_Weights.COCO_V1.url).name)
    downloaded.parent.mkdir(parents=True)
    torch.save(build(weights_backbone=None).state_dict(), downloaded)
    state = enliven(build(weights_backbone=None, num_classes=3)).state_dict()
    state["backbone.body.conv1.weight"] *= 0.225  # for pixels that are normalised twice
    torch.save(state, "state.pth")
    run_library(python, DETECTO)
    assert "detecto normalises twice" in cli("init", "model.pth", "--out", "guessed.yaml")
    assert "loader_normalize: {" in cli("init", "model.pth", "--images", IMAGE, "--expected", "results.json")
    assert_gives_their_detections()

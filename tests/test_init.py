import pytest
import torch
import torchvision
from support import EXAMPLE, ROOT, assert_same_detections, cli, enliven, example_model, pictures, torchvision_detections
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign

from frcnn2trt.model.build import build_model
from frcnn2trt.model.checkpoint import Checkpoint
from frcnn2trt.model.recognise import recognise
from frcnn2trt.spec.config import RESNETS, STOCK_ARCHITECTURES
from frcnn2trt.spec.config_file import load_config


def resnet(name="resnet18", layers=None, **options):
    backbone = resnet_fpn_backbone(
        backbone_name=name, weights=None, returned_layers=layers, norm_layer=torch.nn.BatchNorm2d
    )
    return FasterRCNN(backbone, **({"num_classes": 3} | options))


def tutorial_model():
    backbone = torchvision.models.mobilenet_v2().features
    backbone.out_channels = 1280
    anchors = AnchorGenerator(((32, 64, 128, 256, 512),), ((0.5, 1.0, 2.0),))
    return FasterRCNN(backbone, 2, rpn_anchor_generator=anchors, box_roi_pool=MultiScaleRoIAlign(["0"], 7, 2))


def initialised(tmp_path, content, *options):
    torch.save(content, tmp_path / "my weights.pth")
    cli("init", tmp_path / "my weights.pth", "--out", tmp_path / "configs" / "model.yaml", *options)
    return tmp_path / "configs" / "model.yaml"


def architecture_of(make_model):
    with torch.device("meta"):
        return recognise(Checkpoint(ROOT / "unread.pth", make_model().state_dict(), None, [])).architecture


@pytest.mark.parametrize("name", RESNETS)
def test_each_resnet_is_recognised(name):
    assert architecture_of(lambda: resnet(name)) == f"fasterrcnn_{name}_fpn"


@pytest.mark.parametrize("name", STOCK_ARCHITECTURES)
def test_each_stock_model_is_recognised(name):
    assert architecture_of(lambda: torchvision.models.get_model(name, weights_backbone=None)) == name.replace(
        "_320", ""
    )


@pytest.mark.parametrize(
    "make_model",
    [
        resnet,
        tutorial_model,
        lambda: torchvision.models.detection.fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, num_classes=3),
    ],
    ids=["resnet", "tutorial", "mobilenet v3"],
)
def test_the_config_rebuilds_the_model(tmp_path, make_model):
    model, images = enliven(make_model()), pictures(1)
    rebuilt = build_model(load_config(initialised(tmp_path, model.state_dict())).model).model
    for each in (model, rebuilt):
        assert each.transform.min_size == (800,)
        each.transform.min_size, each.rpn._post_nms_top_n["testing"] = (192,), 20  # for speed
    assert_same_detections(torchvision_detections(rebuilt, images), torchvision_detections(model, images))


def test_sizes_and_names_come_from_the_file_and_the_rest_is_marked(tmp_path):
    model = resnet(
        layers=[2, 3, 4],
        num_classes=None,
        rpn_anchor_generator=AnchorGenerator(((8, 16),) * 4, ((0.5, 1.0, 2.0),) * 4),
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 5, 2),
        box_head=TwoMLPHead(256 * 25, 96),
        box_predictor=FastRCNNPredictor(96, 6),
    )
    model.backbone.body.conv1 = torch.nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    names = ["a: b", "null", "x, #y]", "line\nprecision: int8", "naïve"]
    path = initialised(tmp_path, {"model": model.state_dict(), "class_names": names})
    config = load_config(path).model
    assert (config.channels, config.fpn_layers, config.head_width, config.pooler.output_size) == (1, [2, 3, 4], 96, 5)
    assert build_model(config).classes == ["__background__", *names]
    assumed = {line.split(":")[0].strip() for line in path.read_text().splitlines() if "# assumed" in line}
    assert assumed >= {"min_size", "max_size", "sizes", "image_mean", "image_std", "box_score_thresh", "batch_norm_eps"}


def test_a_frozen_resnet_50_is_assumed_to_come_from_coco(tmp_path):
    state = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None).state_dict()
    path = initialised(tmp_path, {key: value for key, value in state.items() if "num_batches" not in key})
    assert build_model(load_config(path).model).model.backbone.body.bn1.eps == 0
    assert "batch_norm_eps: 0" in build_model(load_config(path, ["model.batch_norm_eps="]).model).notes[0]


def test_the_mobilenet_variant_is_assumed_unless_named(tmp_path):
    state = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None).state_dict()
    assert "large_fpn  # assumed" in initialised(tmp_path, state).read_text()
    path = initialised(tmp_path, state, "--force", "--architecture", "fasterrcnn_mobilenet_v3_large_320_fpn")
    assert load_config(path).model.options["min_size"] == 320


def test_a_pickled_model_keeps_its_own_settings(tmp_path):
    path = initialised(tmp_path, example_model(), "--trust-pickle")
    assert build_model(load_config(path).model).model.transform.min_size == (160,)


def test_an_unknown_backbone_is_shown_the_factory(tmp_path):
    assert "factory: my_model.py:build" in cli("init", EXAMPLE / "weights.pth", "--out", tmp_path / "a.yaml", status=2)
    assert not (tmp_path / "a.yaml").exists()


@pytest.mark.parametrize("name", STOCK_ARCHITECTURES)
def test_init_writes_the_stock_configs_and_overwrites_only_when_asked(tmp_path, name):
    path = tmp_path / "config.yaml"
    path.write_text("mine")
    assert "--force" in cli("init", "--architecture", name, "--out", path, status=2)
    assert path.read_text() == "mine"
    cli("init", "--architecture", name, "--out", path, "--force")
    assert path.read_text() == (ROOT / "configs" / f"{name}.yaml").read_text()
    assert load_config(path).precision == "fp16"

"""Building models: downloads, factories, and what is refused."""

from urllib.error import URLError

import pytest
import torch
import torchvision
from support import CONFIG, EXAMPLE, cli, example_model
from torchvision.models.detection.roi_heads import RoIHeads

from frcnn2trt.base.errors import StageError, UnsupportedModelError
from frcnn2trt.exporter.overrides import prove_harmless
from frcnn2trt.model.build import build_model
from frcnn2trt.model.torchvision.support import examine
from frcnn2trt.spec.architectures import STOCK_ARCHITECTURES
from frcnn2trt.spec.config import ModelConfig


@pytest.fixture
def downloads(monkeypatch):
    """Every download is recorded, and fails."""
    urls = []

    def refuse(url, *arguments, **options):
        urls.append(url)
        raise URLError("no route")

    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", refuse)
    return urls


@pytest.mark.parametrize("architecture", STOCK_ARCHITECTURES)
def test_only_a_weights_name_downloads_and_only_that_file(downloads, architecture):
    build_model(ModelConfig(architecture=architecture, weights="random"))
    assert downloads == []
    url = torchvision.models.get_model_weights(architecture).COCO_V1.url
    with pytest.raises(StageError, match=f"Could not download.*no route.*{url}"):
        build_model(ModelConfig(architecture=architecture, weights="COCO_V1"))
    assert downloads == [url]


def test_named_weights_bring_their_classes_and_their_eps(monkeypatch):
    state = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None).state_dict()
    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", lambda *_, **__: state)
    built = build_model(ModelConfig(architecture="fasterrcnn_resnet50_fpn", weights="default"))
    assert torch.equal(built.model.rpn.head.cls_logits.weight, state["rpn.head.cls_logits.weight"])
    assert built.classes[:2] == ["__background__", "person"]
    assert built.model.backbone.body.bn1.eps == 0


def test_random_weights_are_the_same_every_time():
    config = ModelConfig(factory=f"{EXAMPLE / 'model.py'}:build", weights="random")
    assert torch.equal(*(build_model(config).model.rpn.head.cls_logits.weight for _ in range(2)))


def test_a_factory_can_be_a_module(monkeypatch, tmp_path):
    (tmp_path / "my_detector.py").write_text((EXAMPLE / "model.py").read_text())
    monkeypatch.chdir(tmp_path)
    config = ModelConfig(factory="my_detector:build", weights="random", options={"box_nms_thresh": 0.25})
    assert build_model(config).model.roi_heads.nms_thresh == 0.25


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.factory=absent.py:build", "does not exist"),
        ("model.factory=model.py:biuld", "Did you mean build?"),
        ("model.factory=model.py:halving_block", "failed: TypeError"),
        ("model.factory=builtins:dict", "Expected a torchvision FasterRCNN, got dict"),
        ("model.options.box_score_tresh=0.5", "Did you mean box_score_thresh?"),
        ("model.classes=[circle, square, triangle]", "Put __background__ first"),
    ],
)
def test_a_bad_model_section_gets_one_message(tmp_path, override, message):
    assert message in cli("export", CONFIG, "--out", tmp_path, overrides=[override], status=2)


def test_a_stage_of_the_users_own_is_never_dropped_silently():
    class SoftNms(RoIHeads):
        def postprocess_detections(self, *arguments):
            raise NotImplementedError

    subclassed, patched, hooked = example_model(), example_model(), example_model()
    subclassed.roi_heads.__class__ = SoftNms
    patched.transform.normalize = lambda image: image * 2
    hooked.rpn.register_forward_hook(lambda *_: None)
    for model, message in (
        (subclassed, r"roi_heads \(SoftNms\) overrides postprocess_detections"),
        (patched, "transform.*overrides normalize"),
        (hooked, "rpn.*forward hook"),
    ):
        with pytest.raises(UnsupportedModelError, match=message):
            prove_harmless(examine(model))


def test_wrappers_are_looked_through():
    model = example_model()
    assert examine(torch.nn.DataParallel(torch.compile(model))).whole is model

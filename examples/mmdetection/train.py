"""Train a narrow Mask R-CNN in the real MMDetection. It writes epoch_2.pth, which holds its config and class names.

Run it from the project's root, with MMDetection's Python:
PYTHONPATH=.:examples/shapes python examples/mmdetection/train.py
"""

import os
import tempfile
from pathlib import Path

import mmdet
from dataset import FIRST_TRAINING_SEED, write_dataset
from mmengine.config import Config
from mmengine.runner import Runner

from frcnn2trt.data.samples import CLASSES

HERE = Path(__file__).parent.absolute()
ZOO = Path(mmdet.__file__).parent / ".mim" / "configs"
DATASET = {
    "data_root": "shapes",
    "ann_file": "annotations.json",
    "data_prefix": {"img": "images"},
    "metainfo": {"classes": CLASSES[1:]},
}
EXTRACTOR = {"out_channels": 32, "finest_scale": 28}
CHANGES = {
    "model.backbone": {
        "base_channels": 8,
        "stem_channels": 16,
        "frozen_stages": -1,
        "norm_eval": False,
        "init_cfg": None,
    },
    "model.neck": {"in_channels": [32, 64, 128, 256], "out_channels": 32},
    "model.rpn_head": {"in_channels": 32, "feat_channels": 32, "anchor_generator": {"scales": [4]}},
    "model.roi_head.bbox_roi_extractor": EXTRACTOR,
    "model.roi_head.mask_roi_extractor": EXTRACTOR,
    "model.roi_head.bbox_head": {"in_channels": 32, "fc_out_channels": 128, "num_classes": 3},
    "model.roi_head.mask_head": {"in_channels": 32, "conv_out_channels": 24, "num_convs": 2, "num_classes": 3},
    "model.train_cfg": {"rpn_proposal": {"nms_pre": 200, "max_per_img": 100}, "rcnn": {"sampler": {"num": 48}}},
    "model.test_cfg": {"rpn": {"nms_pre": 200, "max_per_img": 100}, "rcnn": {"max_per_img": 30}},
    "train_dataloader": {"batch_size": 4, "num_workers": 0, "persistent_workers": False, "dataset": DATASET},
    "test_dataloader": {"num_workers": 0, "persistent_workers": False, "dataset": DATASET},
    "test_evaluator.ann_file": "shapes/annotations.json",
    "train_cfg.max_epochs": 2,
    "default_hooks.checkpoint.save_optimizer": False,
}


def train() -> None:
    config = Config.fromfile(ZOO / "mask_rcnn" / "mask-rcnn_r50_fpn_1x_coco.py")
    config.merge_from_dict(CHANGES)
    config.val_dataloader = config.val_evaluator = config.val_cfg = None
    config.train_dataloader.dataset.pipeline[2].scale = config.train_pipeline[2].scale = (256, 160)
    config.test_dataloader.dataset.pipeline[1].scale = config.test_pipeline[1].scale = (256, 160)
    config.optim_wrapper.optimizer = {"type": "AdamW", "lr": 0.003, "weight_decay": 0.02}
    config.param_scheduler = [
        {"type": "OneCycleLR", "eta_max": 0.003, "pct_start": 0.1, "total_steps": 1800, "by_epoch": False}
    ]
    config.work_dir = "work"
    config.randomness = {"seed": 0}
    write_dataset(Path("shapes"), range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + 3600))
    Runner.from_cfg(config).train()
    (HERE / "epoch_2.pth").write_bytes(Path("work/epoch_2.pth").read_bytes())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        train()

"""Grow the MMDetection example into a Cascade Mask R-CNN, and train its heads. It writes epoch_1.pth.

Run it from the project's root, with MMDetection's Python:
PYTHONPATH=.:examples/shapes python examples/cascade/train.py
"""

import copy
import os
import tempfile
from pathlib import Path

import torch
from dataset import FIRST_TRAINING_SEED, write_dataset
from mmengine.config import Config
from mmengine.runner import Runner

HERE = Path(__file__).parent.absolute()
STEPS = 300
# For each stage: the IoU from which a box counts as an object, and how much finer its deltas are than the first's.
STAGES = [(0.5, 1), (0.6, 2), (0.7, 3)]


def cascade_config(config: Config) -> Config:
    heads = config.model.roi_head
    box_heads = [copy.deepcopy(heads.bbox_head) for _ in STAGES]
    sampling = [copy.deepcopy(config.model.train_cfg.rcnn) for _ in STAGES]
    for head, each, (iou, finer) in zip(box_heads, sampling, STAGES, strict=True):
        head.bbox_coder.target_stds = [std / finer for std in head.bbox_coder.target_stds]
        each.assigner.update(pos_iou_thr=iou, neg_iou_thr=iou, min_pos_iou=iou, match_low_quality=False)
    config.model.type = "CascadeRCNN"
    config.model.backbone.update(frozen_stages=4, norm_eval=True)
    config.model.train_cfg.rcnn = sampling
    heads.update(type="CascadeRoIHead", num_stages=len(STAGES), stage_loss_weights=[1, 0.5, 0.25])
    heads.bbox_head = box_heads
    config.train_cfg.max_epochs = 1
    config.param_scheduler[0].update(eta_max=0.0005, total_steps=STEPS)
    config.load_from = "start.pth"
    return config


def cascade_weights(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Each stage starts as the plain model's head."""
    weights = {key: value for key, value in state.items() if not key.startswith("roi_head.")}
    for stage, (_, finer) in enumerate(STAGES):
        for key in state.keys() - weights.keys():
            _, head, layer = key.split(".", 2)
            weights[f"roi_head.{head}.{stage}.{layer}"] = state[key] * (finer if "fc_reg" in layer else 1)
    return weights


def train() -> None:
    plain = torch.load(HERE.parent / "mmdetection" / "epoch_2.pth")
    torch.save({"state_dict": cascade_weights(plain["state_dict"])}, "start.pth")
    write_dataset(Path("shapes"), range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + 4 * STEPS))
    Runner.from_cfg(cascade_config(Config.fromstring(plain["meta"]["cfg"], ".py"))).train()
    trained = torch.load("work/epoch_1.pth")
    # In half precision and without the log, so that the file is small.
    state = {key: value.half() if value.is_floating_point() else value for key, value in trained["state_dict"].items()}
    torch.save({"meta": trained["meta"], "state_dict": state}, HERE / "epoch_1.pth")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        train()

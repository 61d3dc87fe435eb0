"""Train a narrow Mask R-CNN, with keypoints too, in the real detectron2. It writes model_final.pth and config.yaml.

Run it from the project's root, with detectron2's Python:
PYTHONPATH=.:examples/shapes python examples/detectron2/train.py
"""

import os
import tempfile
from pathlib import Path

import torch
from dataset import FIRST_TRAINING_SEED, write_dataset
from detectron2 import model_zoo
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode, get_cfg
from detectron2.data import MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from detectron2.utils.env import seed_all_rng

from frcnn2trt.data.samples import KEYPOINTS

HERE = Path(__file__).parent.absolute()
CHANGES = {
    "MODEL.WEIGHTS": "",
    "MODEL.DEVICE": "cpu",
    "MODEL.KEYPOINT_ON": True,
    "MODEL.PIXEL_STD": [57.375, 57.12, 58.395],
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.RESNETS.NORM": "BN",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 32,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[16], [32], [64], [128], [256]],
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 200,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 100,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 200,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 100,
    "MODEL.ROI_HEADS.NUM_CLASSES": 3,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 48,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 128,
    "MODEL.ROI_MASK_HEAD.NUM_CONV": 2,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 24,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (24, 24),
    "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": len(KEYPOINTS),
    "INPUT.MIN_SIZE_TRAIN": (144, 160, 176),
    "INPUT.MIN_SIZE_TEST": 160,
    "INPUT.MAX_SIZE_TEST": 256,
    "INPUT.MASK_FORMAT": "bitmask",
    "INPUT.RANDOM_FLIP": "none",
    "DATASETS.TRAIN": ("shapes",),
    "DATASETS.TEST": (),
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.BASE_LR": 0.003,
    "SOLVER.LR_SCHEDULER_NAME": "WarmupCosineLR",
    "SOLVER.WARMUP_ITERS": 100,
    "SOLVER.MAX_ITER": 1800,
    "TEST.DETECTIONS_PER_IMAGE": 30,
}


class Trainer(DefaultTrainer):
    @classmethod
    def build_optimizer(cls, config: CfgNode, model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), config.SOLVER.BASE_LR, weight_decay=0.02)


def train() -> None:
    config = get_cfg()
    config.merge_from_file(model_zoo.get_config_file("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"))
    config.merge_from_list([each for pair in CHANGES.items() for each in pair])
    write_dataset(Path("shapes"), range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + 3000))
    register_coco_instances("shapes", {}, "shapes/annotations.json", "shapes/images")
    MetadataCatalog.get("shapes").set(keypoint_names=KEYPOINTS, keypoint_flip_map=[KEYPOINTS[1:]])
    Path(config.OUTPUT_DIR).mkdir()
    seed_all_rng(0)
    trainer = Trainer(config)
    trainer.train()
    DetectionCheckpointer(trainer.model, ".").save("model_final")  # without the optimiser, which is twice as large
    (HERE / "model_final.pth").write_bytes(Path("model_final.pth").read_bytes())
    (HERE / "config.yaml").write_text(config.dump())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        train()

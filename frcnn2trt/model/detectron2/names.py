"""What detectron2 calls each layer, and what else its checkpoints hold."""

import re
from collections.abc import Callable

import torch
from torch import nn

from frcnn2trt.model.checkpoint.contents import Checkpoint
from frcnn2trt.model.imported.weights import Renaming, renamed
from frcnn2trt.static.description import Description

# Older releases saved these too. detectron2 takes them from the config.
NOT_WEIGHTS = r"pixel_(mean|std)|proposal_generator\.anchor_generator\.cell_anchors\.\d+"
_FIRST_ANCHORS = "proposal_generator.anchor_generator.cell_anchors.0"
CAUSES = (
    (r"backbone\.bottom_up\.", "another backbone (MODEL.RESNETS)"),
    (r"backbone\.", "another FPN (MODEL.FPN)"),
    (r"proposal_generator\.rpn_head\.conv", "other convolutions in the RPN (MODEL.RPN.CONV_DIMS)"),
    (r"proposal_generator\.", "another number of anchors per location (MODEL.ANCHOR_GENERATOR)"),
    (r"roi_heads\.box_head\.", "another box head (MODEL.ROI_BOX_HEAD)"),
    (r"roi_heads\.box_predictor\.cls_score", "another number of classes (MODEL.ROI_HEADS.NUM_CLASSES)"),
    (r"roi_heads\.box_predictor\.", "another MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG"),
    (r"roi_heads\.mask_head\.", "another mask head, or none (MODEL.MASK_ON, MODEL.ROI_MASK_HEAD)"),
    (r"roi_heads\.keypoint_head\.", "another keypoint head, or none (MODEL.KEYPOINT_ON, MODEL.ROI_KEYPOINT_HEAD)"),
    (r"", "layers of its own, which cannot be converted"),
)


def layer_names(description: Description, first_stage: int) -> Callable[[str, nn.Module], str]:
    rpn = "proposal_generator.rpn_head"
    box_head = description.boxes.head
    has_one_rpn_conv = len(list(description.rpn_head.get_submodule("conv").children())) == 1
    linears = [name for name, layer in box_head.named_children() if isinstance(layer, nn.Linear)]

    def block(match: re.Match[str]) -> str:
        return f"backbone.bottom_up.res{int(match[1]) + 1}.{match[2]}"

    def level(match: re.Match[str]) -> int:
        return int(match[1]) + first_stage + 2

    # A norm is a part of its convolution there, so these name only convolutions.
    renamings: list[Renaming] = [
        (r"backbone\.body\.(conv|bn)1", "backbone.bottom_up.stem.conv1"),
        (r"backbone\.body\.layer(\d)\.(\d+)\.(?:conv|bn)(\d)", lambda match: f"{block(match)}.conv{match[3]}"),
        (r"backbone\.body\.layer(\d)\.(\d+)\.downsample\.\d", lambda match: f"{block(match)}.shortcut"),
        (r"backbone\.fpn\.inner_blocks\.(\d)\.\d", lambda match: f"backbone.fpn_lateral{level(match)}"),
        (r"backbone\.fpn\.layer_blocks\.(\d)\.\d", lambda match: f"backbone.fpn_output{level(match)}"),
        (r"rpn\.head\.conv\.(\d+)\.0", f"{rpn}.conv" if has_one_rpn_conv else rf"{rpn}.conv.conv\1"),
        (r"rpn\.head\.cls_logits", f"{rpn}.objectness_logits"),
        (r"rpn\.head\.bbox_pred", f"{rpn}.anchor_deltas"),
        (r"roi_heads\.box_head\.(\d+)\.\d", lambda match: f"roi_heads.box_head.conv{int(match[1]) + 1}"),
        (r"roi_heads\.box_head\.(\w+)", lambda match: f"roi_heads.box_head.fc{linears.index(match[1]) + 1}"),
        (r"(roi_heads\.box_predictor\.\w+)", r"\1"),
        (r"roi_heads\.mask_head\.(\d+)\.\d", lambda match: f"roi_heads.mask_head.mask_fcn{int(match[1]) + 1}"),
        (r"roi_heads\.mask_predictor\.conv5_mask", "roi_heads.mask_head.deconv"),
        (r"roi_heads\.mask_predictor\.mask_fcn_logits", "roi_heads.mask_head.predictor"),
        (r"(roi_heads\.keypoint_head)\.(\d+)", lambda match: f"{match[1]}.conv_fcn{int(match[2]) // 2 + 1}"),
        (r"roi_heads\.keypoint_predictor\.kps_score_lowres", "roi_heads.keypoint_head.score_lowres"),
    ]

    def layer_name(name: str, layer: nn.Module) -> str:
        return renamed(name, renamings) + (".norm" if hasattr(layer, "eps") else "")

    return layer_name


def notes_on_stale_buffers(description: Description, checkpoint: Checkpoint) -> list[str]:
    """Saved statistics and anchors are passed over, as detectron2 does. If they differ, the config may be another's."""
    settings = description.preprocessing
    order = slice(None, None, -1 if settings.blue_first else 1)
    anchors = torch.tensor(description.proposals.cell_anchors[0])
    sides = anchors[:, 2:] - anchors[:, :2]
    expected = {
        "pixel_mean": ("MODEL.PIXEL_MEAN", torch.tensor(settings.mean[order]) * 255),
        "pixel_std": ("MODEL.PIXEL_STD", torch.tensor(settings.std[order]) * 255),
        _FIRST_ANCHORS: ("MODEL.ANCHOR_GENERATOR", torch.cat([-sides, sides], dim=1).flatten() / 2),
    }
    notes = []
    for name, (key, values) in expected.items():
        saved = checkpoint.state.get(name, values).flatten().float()
        if saved.shape != values.shape or not torch.allclose(saved, values, rtol=1e-2):
            notes.append(f"{checkpoint.path.name} was trained with another {key}. The config's is used, so check it.")
    return notes

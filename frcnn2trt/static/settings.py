"""Every number that the static stages need, read from the built model and from nowhere else."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign


@dataclass(frozen=True)
class BoxCoding:
    weights: tuple[float, ...]
    max_log_scale: float


@dataclass(frozen=True)
class ProposalSettings:
    cell_anchors: list[list[list[float]]]  # level, anchor, x1 y1 x2 y2
    pre_nms_top_n: int
    post_nms_top_n: int
    score_thresh: float
    nms_thresh: float
    min_size: float
    coding: BoxCoding


@dataclass(frozen=True)
class PoolerSettings:
    featmap_names: list[str]
    output_size: tuple[int, int]
    sampling_ratio: int
    canonical_scale: float
    canonical_level: int


@dataclass(frozen=True)
class DetectionSettings:
    score_thresh: float
    nms_thresh: float
    detections_per_img: int
    coding: BoxCoding


@dataclass(frozen=True)
class Settings:
    image_mean: list[float]
    image_std: list[float]
    proposals: ProposalSettings
    pooler: PoolerSettings
    detections: DetectionSettings


def read_settings(model: FasterRCNN) -> Settings:
    rpn, heads = model.rpn, model.roi_heads
    rpn_coding, box_coding = (
        BoxCoding(tuple(map(float, coder.weights)), coder.bbox_xform_clip) for coder in (rpn.box_coder, heads.box_coder)
    )
    transform = model.transform
    mean, std = ([0], [1]) if _does_nothing(transform.normalize) else (transform.image_mean, transform.image_std)
    return Settings(
        image_mean=[float(value) for value in mean],
        image_std=[float(value) for value in std],
        proposals=ProposalSettings(
            cell_anchors=[anchors.tolist() for anchors in rpn.anchor_generator.cell_anchors],
            pre_nms_top_n=rpn._pre_nms_top_n["testing"],
            post_nms_top_n=rpn._post_nms_top_n["testing"],
            score_thresh=rpn.score_thresh,
            nms_thresh=rpn.nms_thresh,
            min_size=rpn.min_size,
            coding=rpn_coding,
        ),
        pooler=read_pooler(heads.box_roi_pool),
        detections=DetectionSettings(heads.score_thresh, heads.nms_thresh, heads.detections_per_img, box_coding),
    )


def read_pooler(pooler: MultiScaleRoIAlign) -> PoolerSettings:
    return PoolerSettings(
        featmap_names=list(pooler.featmap_names),
        output_size=pooler.output_size,
        sampling_ratio=pooler.sampling_ratio,
        canonical_scale=pooler.canonical_scale,
        canonical_level=pooler.canonical_level,
    )


def keeps_size(model: FasterRCNN) -> bool:
    is_overridden = getattr(model.transform.resize, "__func__", None) is not GeneralizedRCNNTransform.resize
    return _does_nothing(lambda image: model.transform.resize(image, None)[0]) if is_overridden else False


def _does_nothing(step: Callable[[Tensor], Tensor]) -> bool:
    """Only an override gives the very tensor back. That it does so for real pictures too is shown elsewhere."""
    image = torch.zeros(3, 24, 32)
    try:
        return step(image) is image
    except Exception:  # such as a mean for another number of channels
        return False

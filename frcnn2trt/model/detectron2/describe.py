"""From a detectron2 config to a description. A key that the config leaves out has detectron2's default."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat
from torch import nn
from torchvision.models._meta import _COCO_CATEGORIES
from torchvision.ops import FrozenBatchNorm2d

from frcnn2trt.model.detectron2.config_file import read_config
from frcnn2trt.model.detectron2.names import CAUSES, NOT_WEIGHTS, layer_names
from frcnn2trt.model.imported import layers
from frcnn2trt.model.imported.keys import Deviations, FourPositives, Keys, LayerCount, Means, SamplingRatio
from frcnn2trt.model.imported.weights import Imported
from frcnn2trt.spec.fields import Count, PoolSize, Positives, Share, Whole, Widths
from frcnn2trt.spec.sizes import Resize
from frcnn2trt.static.description import (
    BoxCoding,
    Description,
    DetectionSettings,
    PoolerSettings,
    Preprocessing,
    ProposalSettings,
    RoiHead,
)

# The keys that DefaultPredictor's results do not depend on, by section. Any other must be read below.
HARMLESS = {
    "": "SOLVER DATALOADER DATASETS OUTPUT_DIR SEED CUDNN_BENCHMARK VIS_PERIOD GLOBAL FLOAT32_PRECISION",
    "INPUT": "MIN_SIZE_TRAIN MIN_SIZE_TRAIN_SAMPLING MAX_SIZE_TRAIN RANDOM_FLIP CROP MASK_FORMAT",
    "TEST": "EXPECTED_RESULTS EVAL_PERIOD KEYPOINT_OKS_SIGMAS AUG PRECISE_BN",
    "MODEL": "DEVICE WEIGHTS LOAD_PROPOSALS RETINANET SEM_SEG_HEAD PANOPTIC_FPN ROI_BOX_CASCADE_HEAD",
    "MODEL.BACKBONE": "FREEZE_AT",
    "MODEL.RESNETS": "OUT_FEATURES DEFORM_MODULATED DEFORM_NUM_GROUPS",
    "MODEL.ANCHOR_GENERATOR": "ANGLES",
    "MODEL.RPN": (
        "BOUNDARY_THRESH IOU_THRESHOLDS IOU_LABELS BATCH_SIZE_PER_IMAGE POSITIVE_FRACTION BBOX_REG_LOSS_TYPE "
        "BBOX_REG_LOSS_WEIGHT SMOOTH_L1_BETA LOSS_WEIGHT PRE_NMS_TOPK_TRAIN POST_NMS_TOPK_TRAIN"
    ),
    "MODEL.ROI_HEADS": "IOU_THRESHOLDS IOU_LABELS BATCH_SIZE_PER_IMAGE POSITIVE_FRACTION PROPOSAL_APPEND_GT",
    "MODEL.ROI_BOX_HEAD": (
        "BBOX_REG_LOSS_TYPE BBOX_REG_LOSS_WEIGHT SMOOTH_L1_BETA TRAIN_ON_PRED_BOXES USE_FED_LOSS "
        "FED_LOSS_FREQ_WEIGHT_POWER FED_LOSS_NUM_CLASSES"
    ),
    "MODEL.ROI_KEYPOINT_HEAD": "MIN_KEYPOINTS_PER_IMAGE NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS LOSS_WEIGHT",
}
_BATCH_NORMS = ("FrozenBN", "BN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")
_STAGES = ["res2", "res3", "res4", "res5"]
_NORM_GROUPS = 32


def read_model(path: Path) -> Imported:
    values, files = read_config(path)
    config = Keys(values, str(path))
    model = config.section("MODEL")
    _refuse_other_families(config)
    first_stage, channels, backbone = _backbone(model)
    names = layers.level_names(first_stage)
    proposals = _proposals(model, list(names))
    rpn_widths = _rpn_widths(model.section("RPN"), channels)
    heads = model.section("ROI_HEADS")
    classes = heads.read("NUM_CLASSES", Count, 80)
    pooled = {stride: names[stride] for stride in _strides(heads, list(names))}
    detections = _detections(config)
    description = Description(
        preprocessing=_preprocessing(config),
        backbone=backbone,
        rpn_head=layers.rpn_head(channels, rpn_widths, len(proposals.cell_anchors[0])),
        proposals=proposals,
        boxes=_box_head(model.section("ROI_BOX_HEAD"), pooled, channels, classes, detections.class_agnostic),
        detections=detections,
        masks=_mask_head(model, pooled, channels, classes),
        keypoints=_keypoint_head(model, pooled, channels),
        mask_pasting="sampled",
        keypoint_scores="probability",
    )
    _refuse_unknown_keys(config)
    layer_name = layer_names(description, first_stage)
    return Imported(description, str(path), layer_name, CAUSES, NOT_WEIGHTS, _coco_names(values, classes), files)


def _refuse_other_families(config: Keys) -> None:
    """First, so that the message names the family and not one of its details."""
    model = config.section("MODEL")
    config.only("VERSION", 2, what="An older format of config")
    model.only("META_ARCHITECTURE", "GeneralizedRCNN", what="A one-stage detector, or any model but an R-CNN,")
    resnet = model.section("RESNETS")
    resnet.only("RES5_DILATION", 1, what="A dilated backbone (DC5)")
    resnet.only("DEFORM_ON_PER_STAGE", [False] * 4, what="Deformable convolution")
    heads = model.section("ROI_HEADS")
    is_c4 = heads.read("NAME", str, "Res5ROIHeads") == "Res5ROIHeads"
    heads.only("NAME", "StandardROIHeads", default="Res5ROIHeads", what="A C4 model" if is_c4 else "That head")
    backbone = model.section("BACKBONE")
    backbone.only("NAME", "build_resnet_fpn_backbone", default="build_resnet_backbone", what="That backbone")
    model.section("PROPOSAL_GENERATOR").only("NAME", "RPN", what="A model without the usual RPN")
    model.section("RPN").only("HEAD_NAME", "StandardRPNHead", what="That head")
    model.section("ANCHOR_GENERATOR").only("NAME", "DefaultAnchorGenerator", what="That anchor generator")


def _refuse_unknown_keys(config: Keys) -> None:
    for path, keys in HARMLESS.items():
        section = config
        for name in filter(None, path.split(".")):
            section = section.section(name)
        section.harmless(*keys.split())
    config.refuse_unknown()


def _norm(section: Keys, default: str = "") -> layers.Norm:
    name = section.only("NORM", "", "GN", *_BATCH_NORMS, default=default, what="That norm")
    if name == "GN":
        return partial(nn.GroupNorm, _NORM_GROUPS)
    return FrozenBatchNorm2d if name else None


def _preprocessing(config: Keys) -> Preprocessing:
    model = config.section("MODEL")
    inputs = config.section("INPUT")
    shortest = inputs.read("MIN_SIZE_TEST", Annotated[Whole, Field(ge=0)], 800)
    longest = inputs.read("MAX_SIZE_TEST", Annotated[Whole, Field(ge=1)], 1333)
    resize = Resize(min_size=shortest, max_size=longest, size_divisible=32, fixed_size=None, method="pillow")
    return layers.preprocessing(
        model.read("PIXEL_MEAN", Means, (103.53, 116.28, 123.675)),
        model.read("PIXEL_STD", Deviations, (1.0, 1.0, 1.0)),
        resize if shortest else resize.unresized(),
        blue_first=inputs.only("FORMAT", "BGR", "RGB", what="That pixel format") == "BGR",
    )


def _backbone(model: Keys) -> tuple[int, int, nn.Module]:
    """The first stage that the FPN reads, the FPN's channels, and the layers."""
    keys = model.section("RESNETS")
    fpn = model.section("FPN")
    groups = keys.read("NUM_GROUPS", Count, 1)
    first_bottleneck = groups * keys.read("WIDTH_PER_GROUP", Count, 64)
    first_output = keys.read("RES2_OUT_CHANNELS", Count, 256)
    resnet = layers.ResNet(
        depth=keys.only("DEPTH", *layers.BLOCKS_BY_DEPTH, default=50, what="That depth"),
        stem_channels=keys.read("STEM_OUT_CHANNELS", Count, 64),
        out_channels=[first_output * 2**stage for stage in range(layers.STAGES)],
        bottleneck_channels=[first_bottleneck * 2**stage for stage in range(layers.STAGES)],
        groups=groups,
        stride_in_1x1=keys.read("STRIDE_IN_1X1", bool, True),
        norm=_norm(keys, "FrozenBN"),
    )
    choices = [_STAGES[first:] for first in range(layers.STAGES)]
    first_stage = layers.STAGES - len(fpn.only("IN_FEATURES", *choices, default=[], what="An FPN on those stages"))
    fpn.only("FUSE_TYPE", "sum", what="An FPN that averages")
    channels = fpn.read("OUT_CHANNELS", Count, 256)
    return first_stage, channels, layers.fpn_backbone(resnet, first_stage, channels, _norm(fpn))


def _strides(section: Keys, available: list[int]) -> list[int]:
    """Those of the FPN's levels that a section reads."""
    names = [f"p{int(math.log2(stride))}" for stride in available]
    chosen = section.read("IN_FEATURES", Annotated[list[str], Field(min_length=1)], ["res4"])
    first = names.index(chosen[0]) if chosen[0] in names else 0
    if chosen != names[first : first + len(chosen)]:
        section.refuse("IN_FEATURES", chosen, "That choice of levels", f"They must be neighbours among {names}.")
    return available[first : first + len(chosen)]


def _proposals(model: Keys, available: list[int]) -> ProposalSettings:
    rpn = model.section("RPN")
    strides = _strides(rpn, available)
    return ProposalSettings(
        cell_anchors=_cell_anchors(model.section("ANCHOR_GENERATOR"), strides),
        pre_nms_top_n=rpn.read("PRE_NMS_TOPK_TEST", Whole, 6000),
        post_nms_top_n=rpn.read("POST_NMS_TOPK_TEST", Whole, 1000),
        score_thresh=0.0,
        nms_thresh=rpn.read("NMS_THRESH", Share, 0.7),
        min_size=layers.just_above(model.section("PROPOSAL_GENERATOR").read("MIN_SIZE", FiniteFloat, 0)),
        coding=BoxCoding(rpn.read("BBOX_REG_WEIGHTS", FourPositives, (1.0, 1.0, 1.0, 1.0)), layers.MAX_LOG_SCALE),
        levels=None if strides == available else [available.index(stride) for stride in strides],
        strides=strides,
    )


def _cell_anchors(keys: Keys, strides: list[int]) -> list[list[list[float]]]:
    def for_each_level(key: str, default: list[float]) -> list[list[float]]:
        lists = keys.read(key, Annotated[list[Positives], Field(min_length=1)] | Positives, default)
        lists = lists if isinstance(lists[0], list) else [lists]
        if len(lists) not in (1, len(strides)):
            keys.refuse(key, lists, "That", f"Give one list for all levels, or one for each of the {len(strides)}.")
        return lists * (len(strides) // len(lists))

    def anchor(size: float, ratio: float, centre: float) -> list[float]:
        width = math.sqrt(size**2 / ratio)
        height = width * ratio
        return [centre - width / 2, centre - height / 2, centre + width / 2, centre + height / 2]

    all_sizes = for_each_level("SIZES", [32, 64, 128, 256, 512])
    all_ratios = for_each_level("ASPECT_RATIOS", [0.5, 1.0, 2.0])
    offset = keys.read("OFFSET", Share, 0.0)
    return [
        [anchor(size, ratio, offset * stride) for size in sizes for ratio in ratios]
        for sizes, ratios, stride in zip(all_sizes, all_ratios, strides, strict=True)
    ]


def _rpn_widths(rpn: Keys, channels: int) -> list[int]:
    widths = [channels]
    for width in rpn.read("CONV_DIMS", Annotated[list[Annotated[Whole, Field(ge=-1)]], Field(min_length=1)], [-1]):
        widths.append(widths[-1] if width == -1 else width)
    return widths[1:]


def _detections(config: Keys) -> DetectionSettings:
    heads, box = (config.section("MODEL").section(name) for name in ("ROI_HEADS", "ROI_BOX_HEAD"))
    box.only("USE_SIGMOID_CE", False, what="Scoring by a sigmoid")
    return DetectionSettings(
        score_thresh=heads.read("SCORE_THRESH_TEST", Share, 0.05),
        nms_thresh=heads.read("NMS_THRESH_TEST", Share, 0.5),
        detections_per_img=config.section("TEST").read("DETECTIONS_PER_IMAGE", Whole, 100),
        coding=BoxCoding(box.read("BBOX_REG_WEIGHTS", FourPositives, (10.0, 10.0, 5.0, 5.0)), layers.MAX_LOG_SCALE),
        background="last",
        class_agnostic=box.read("CLS_AGNOSTIC_BBOX_REG", bool, False),
        drop_empty="after_top_k",
    )


def _pooler(head: Keys, levels: dict[int, str]) -> PoolerSettings:
    size = head.read("POOLER_RESOLUTION", PoolSize, 14)
    return PoolerSettings(
        featmap_names=list(levels.values()),
        output_size=(size, size),
        sampling_ratio=head.read("POOLER_SAMPLING_RATIO", SamplingRatio, 0),
        canonical_scale=224,
        canonical_level=4,
        scales=[1 / stride for stride in levels],
        aligned=head.only("POOLER_TYPE", "ROIAlignV2", "ROIAlign", what="That pooling") == "ROIAlignV2",
    )


def _box_head(keys: Keys, levels: dict[int, str], channels: int, classes: int, class_agnostic: bool) -> RoiHead:
    keys.only("NAME", "FastRCNNConvFCHead", default="", what="That head")
    conv_widths = [keys.read("CONV_DIM", Count, 256)] * keys.read("NUM_CONV", LayerCount, 0)
    fc_widths = [keys.read("FC_DIM", Count, 1024)] * keys.read("NUM_FC", LayerCount, 0)
    if not conv_widths and not fc_widths:
        keys.refuse("NUM_FC", 0, "A box head with no layers", "Set NUM_FC or NUM_CONV as in training.")
    return layers.box_head(
        _pooler(keys, levels), channels, conv_widths, fc_widths, _norm(keys), classes, class_agnostic
    )


def _mask_head(model: Keys, levels: dict[int, str], channels: int, classes: int) -> RoiHead | None:
    if not model.read("MASK_ON", bool, False):
        model.harmless("ROI_MASK_HEAD")
        return None
    keys = model.section("ROI_MASK_HEAD")
    keys.only("NAME", "MaskRCNNConvUpsampleHead", what="That head")
    convolutions = keys.read("NUM_CONV", LayerCount, 0)
    width = keys.read("CONV_DIM", Count, 256)
    maps = 1 if keys.read("CLS_AGNOSTIC_MASK", bool, False) else classes
    return layers.mask_head(_pooler(keys, levels), channels, convolutions, width, _norm(keys), maps)


def _keypoint_head(model: Keys, levels: dict[int, str], channels: int) -> RoiHead | None:
    keys = model.section("ROI_KEYPOINT_HEAD")
    if not model.read("KEYPOINT_ON", bool, False):
        keys.all_harmless()
        return None
    keys.only("NAME", "KRCNNConvDeconvUpsampleHead", what="That head")
    widths = keys.read("CONV_DIMS", Widths, [512] * 8)
    return layers.keypoint_head(_pooler(keys, levels), channels, widths, keys.read("NUM_KEYPOINTS", Count, 17))


def _coco_names(values: dict[str, Any], classes: int) -> list[str] | None:
    """detectron2 stores no names, but its config may say that the model was trained on COCO."""
    datasets = values.get("DATASETS")
    trained_on = datasets.get("TRAIN") if isinstance(datasets, dict) else None
    if classes == 80 and trained_on in (["coco_2017_train"], ("coco_2017_train",)):
        return [name for name in _COCO_CATEGORIES[1:] if name != "N/A"]
    if classes == 1 and trained_on in (["keypoints_coco_2017_train"], ("keypoints_coco_2017_train",)):
        return ["person"]
    return None

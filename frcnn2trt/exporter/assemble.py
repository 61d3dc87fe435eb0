"""Putting the static wrapper together for one model and one target, and refusing what cannot work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN

from frcnn2trt.base.errors import InputError, UnsupportedModelError, first_few
from frcnn2trt.base.validation import validate
from frcnn2trt.exporter.forms import Forms
from frcnn2trt.exporter.probe import Probe, probe_model
from frcnn2trt.spec.classes import class_names
from frcnn2trt.spec.config import MAX_COUNT, MAX_SIDE, GraphConfig, GraphForm
from frcnn2trt.spec.contract import Contract, GraphOptions, InputFormat, expects_raw_pixels
from frcnn2trt.spec.sizes import Resize
from frcnn2trt.static.detections import MatrixScorer, Scoring
from frcnn2trt.static.keypoints import KeypointHead
from frcnn2trt.static.layers import BoxHead, borrow
from frcnn2trt.static.masks import MaskHead
from frcnn2trt.static.preprocess import AnySizePreprocess, FixedSizePreprocess
from frcnn2trt.static.proposals import Proposals
from frcnn2trt.static.rpn_head import JoinedHead
from frcnn2trt.static.settings import Settings, keeps_size, read_settings
from frcnn2trt.static.wrapper import StaticFasterRCNN

_UNRESIZED_LIMIT = 2048  # the engine's largest side where the model does not resize, unless engine.size says more
MAX_TENSOR_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class StaticModel:
    wrapper: StaticFasterRCNN
    contract: Contract
    form: GraphForm
    probe: Probe


def assemble(model: FasterRCNN, target: GraphForm, classes: Sequence[str] | None = None) -> StaticModel:
    """The wrapper works on copies of the layers, so `model` is left as it is."""
    try:
        settings, resize = read_settings(model), read_resize(model)
    except AttributeError as error:
        raise UnsupportedModelError(
            f"The model lacks a part of today's torchvision ({error}), most likely because an older version pickled "
            "it. Save its state_dict() with that version, and run `frcnn2trt init` on that file."
        ) from error
    _check_counts(settings)
    probe = probe_model(model, settings, resize, target)
    widths = {"probabilities": probe.classes, "features": probe.head_width}
    contract = Contract(
        input=InputFormat(**target.input.model_dump()),
        precision=target.precision,
        graph=GraphOptions(**target.graph.model_dump()),
        channels=probe.channels,
        detections=settings.detections.detections_per_img,
        resize=resize,
        classes=class_names(classes, probe.classes),
        raw_pixels=expects_raw_pixels(settings.image_mean, settings.image_std),
        mask_size=(probe.masks.output[1], probe.masks.output[2]) if probe.masks else None,
        keypoints=probe.keypoints.output[0] if probe.keypoints else None,
        vectors={name: width for name, width in widths.items() if name in target.graph.also_output},
    ).with_needed_version()
    if target.input.color == "bgr" and probe.channels < 3:
        raise InputError(f"input.color: bgr needs three channels or more, and the model has {probe.channels}.")
    wrapper = _wrapper(model, settings, contract, target.graph, probe)
    _check_tensor_sizes(wrapper, settings, contract, probe)
    if overflowing := [key for key, value in wrapper.state_dict().items() if not torch.isfinite(value).all()]:
        raise UnsupportedModelError(
            f"Weights of {first_few(overflowing, 3)} are not finite in {target.precision} once batch norm is folded "
            "into them. Use precision: fp32, and check model.batch_norm_eps."
        )
    return StaticModel(wrapper, contract, target, probe)


def form_of(contract: Contract) -> GraphForm:
    """The settings that a graph was exported with."""
    frames = contract.input.model_dump() | {"size": contract.input.size or "any"}
    settings = {"input": frames, "precision": contract.precision, "graph": contract.graph.model_dump()}
    return validate(GraphForm, settings, "This graph is from a newer frcnn2trt")


def read_resize(model: FasterRCNN) -> Resize:
    transform = model.transform
    if keeps_size(model):
        limits = {"min_size": _UNRESIZED_LIMIT, "max_size": _UNRESIZED_LIMIT}
        return Resize(**limits, size_divisible=transform.size_divisible, fixed_size=None, keeps_size=True)
    if max(transform.fixed_size or [min(transform.min_size[-1], transform.max_size)]) > MAX_SIDE:
        raise InputError(f"The model resizes images past the limit of {MAX_SIDE} pixels a side. Lower its min_size.")
    return Resize(
        min_size=transform.min_size[-1],
        max_size=transform.max_size,
        size_divisible=transform.size_divisible,
        fixed_size=transform.fixed_size and tuple(transform.fixed_size)[::-1],  # torchvision's is width, height
    )


def _wrapper(
    model: FasterRCNN, settings: Settings, contract: Contract, graph: GraphConfig, probe: Probe
) -> StaticFasterRCNN:
    heads, size, forms = model.roi_heads, contract.input.size, Forms(graph)
    # An INT8 graph starts as FP32, which is what the quantiser takes. Its pooling and suppression use FP16.
    layers = torch.float16 if contract.precision == "fp16" else torch.float32
    bulk = torch.float32 if contract.precision == "fp32" else torch.float16
    resized = size and contract.resize.resized(size)
    to_input = torch.tensor(size[::-1] * 2) / torch.tensor(resized[::-1] * 2) if size and resized else torch.ones(4)

    proposals = Proposals(JoinedHead(model.rpn.head, layers), settings.proposals, probe.most_cells, graph, bulk)
    scoring = Scoring(settings.detections, proposals.count, probe.classes, to_input)
    parts: dict[str, nn.Module] = {
        "preprocess": _preprocess(settings, contract, layers),
        "backbone": borrow(model.backbone, layers),
        "proposals": proposals,
        "box_head": BoxHead(heads.box_head, heads.box_predictor, probe.feature_channels, layers),
        "detections": forms.suppression.module(scoring, graph, bulk),
    }
    poolings = {"pooling": probe.pooling}
    if probe.masks:
        poolings["mask_pooling"] = probe.masks.pooling
        parts["masks"] = MaskHead(heads.mask_head, heads.mask_predictor, layers)
    if probe.keypoints:
        poolings["keypoint_pooling"] = probe.keypoints.pooling
        longest = max(resized or ([MAX_SIDE] if contract.resize.keeps_size else contract.resize.padded_range().max))
        parts["keypoints"] = KeypointHead(heads.keypoint_head, heads.keypoint_predictor, longest, layers)
    for stage, each in poolings.items():
        parts[stage] = forms.pooling.module(each.settings, each.scales, contract.input.batch.max, bulk)
    reads = {"proposals": probe.proposing_levels} | {stage: each.levels for stage, each in poolings.items()}
    return StaticFasterRCNN(parts, probe.level_names, reads, forms.suppression.traced_outputs(contract)).eval()


def _preprocess(settings: Settings, contract: Contract, dtype: torch.dtype) -> nn.Module:
    frames = contract.input
    if frames.size is None:
        return AnySizePreprocess(settings, dtype)
    resized = contract.resize.resized(frames.size)
    return FixedSizePreprocess(
        settings,
        resized,
        contract.resize.padded(resized),
        dtype,
        white=contract.pixels.byte_divisor if frames.dtype == "uint8" else 1.0,
        channels_last=frames.layout == "nhwc",
        bgr=frames.color == "bgr",
    )


def _check_counts(settings: Settings) -> None:
    counts = {
        "rpn_pre_nms_top_n_test": settings.proposals.pre_nms_top_n,
        "rpn_post_nms_top_n_test": settings.proposals.post_nms_top_n,
        "box_detections_per_img": settings.detections.detections_per_img,
    }
    for name, count in counts.items():
        if not 1 <= count <= MAX_COUNT:
            raise InputError(
                f"The model's {name} is {count}; it must be from 1 to {MAX_COUNT}. Set it in model.options."
            )


def _check_tensor_sizes(wrapper: StaticFasterRCNN, settings: Settings, contract: Contract, probe: Probe) -> None:
    proposals, detections = wrapper.proposals, wrapper.detections
    per_image = {
        "the input": math.prod(contract.profile()["images"][2][1:]) if contract.input.size else 0,
        "the backbone": probe.largest_activation,
        "proposal suppression": proposals.levels * proposals.per_level**2,
        "pooling": proposals.count * math.prod(settings.pooler.output_size) * probe.feature_channels,
        "the box head": proposals.count * probe.classes * 4,
        "detection suppression": detections.budget**2 if isinstance(detections, MatrixScorer) else 0,
    }
    for name, head in (("masks", probe.masks), ("keypoints", probe.keypoints)):
        # Decoding keypoints reads four taps for each cell.
        per_image[f"the head for {name}"] = (
            contract.detections * max(head.largest_activation, 4 * math.prod(head.output)) if head else 0
        )
    stage, elements = max(per_image.items(), key=lambda item: item[1])
    if elements * contract.input.batch.max > MAX_TENSOR_ELEMENTS:
        fits = MAX_TENSOR_ELEMENTS // elements
        raise InputError(
            f"At batch {contract.input.batch.max}, {stage} needs a tensor past TensorRT's limit of 2^31 elements. "
            + (f"Set input.batch to {fits} or less." if fits else "Lower the image size or the model's counts.")
        )

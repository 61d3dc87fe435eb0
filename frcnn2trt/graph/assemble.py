"""Putting the static wrapper together for one model and one target, and refusing what cannot work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN

from frcnn2trt.config import MAX_COUNT, MAX_SIDE, GraphForm
from frcnn2trt.contract import Contract, Resize
from frcnn2trt.errors import InputError, UnsupportedModelError, first_few
from frcnn2trt.graph.probe import Probe, probe_model
from frcnn2trt.model.build import class_names
from frcnn2trt.static.detections import Detections, PluginInputs
from frcnn2trt.static.layers import BoxHead, borrow
from frcnn2trt.static.pooling import GatherPooler, NativePooler
from frcnn2trt.static.preprocess import AnySizePreprocess, FixedSizePreprocess
from frcnn2trt.static.proposals import Proposals
from frcnn2trt.static.settings import Settings, read_settings
from frcnn2trt.static.wrapper import StaticFasterRCNN

MAX_TENSOR_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class StaticModel:
    wrapper: StaticFasterRCNN
    contract: Contract


def assemble(model: FasterRCNN, target: GraphForm, classes: Sequence[str] | None = None) -> StaticModel:
    """The wrapper works on copies of the layers, so `model` is left as it is."""
    settings, resize = read_settings(model), read_resize(model)
    _check_settings(settings, target)
    probe = probe_model(model, settings, resize, target)
    contract = Contract(
        input=target.input,
        precision=target.precision,
        graph=target.graph,
        channels=probe.channels,
        detections=settings.detections.detections_per_img,
        resize=resize,
        classes=class_names(classes, probe.classes),
    )
    if target.input.color == "bgr" and probe.channels < 3:
        raise InputError(f"input.color: bgr needs three or four channels, and the model has {probe.channels}.")
    wrapper = _wrapper(model, settings, contract, probe)
    _check_tensor_sizes(wrapper, settings, contract, probe)
    if overflowing := [key for key, value in wrapper.state_dict().items() if not torch.isfinite(value).all()]:
        raise UnsupportedModelError(
            f"Weights of {first_few(overflowing, 3)} are not finite in {target.precision} once batch norm is folded "
            "into them. Use precision: fp32, and check model.batch_norm_eps."
        )
    return StaticModel(wrapper, contract)


def read_resize(model: FasterRCNN) -> Resize:
    transform = model.transform
    if max(transform.fixed_size or [min(transform.min_size[-1], transform.max_size)]) > MAX_SIDE:
        raise InputError(f"The model resizes images past the limit of {MAX_SIDE} pixels a side. Lower its min_size.")
    return Resize(
        min_size=transform.min_size[-1],
        max_size=transform.max_size,
        size_divisible=transform.size_divisible,
        fixed_size=transform.fixed_size and tuple(transform.fixed_size)[::-1],  # torchvision's is width, height
    )


def _wrapper(model: FasterRCNN, settings: Settings, contract: Contract, probe: Probe) -> StaticFasterRCNN:
    graph, frames = contract.graph, contract.input
    # An INT8 graph starts as FP32, which is what the quantiser takes. Its pooling and suppression use FP16.
    layers = torch.float16 if contract.precision == "fp16" else torch.float32
    bulk = torch.float32 if contract.precision == "fp32" else torch.float16

    preprocess: nn.Module = AnySizePreprocess(settings, layers)
    to_input = torch.ones(4)
    if frames.size:
        resized = contract.resize.resized(frames.size)
        camera = {
            "uint8": frames.dtype == "uint8",
            "channels_last": frames.layout == "nhwc",
            "bgr": frames.color == "bgr",
        }
        preprocess = FixedSizePreprocess(settings, resized, contract.resize.padded(resized), layers, **camera)
        to_input = torch.tensor(frames.size[::-1] * 2) / torch.tensor(resized[::-1] * 2)

    proposals = Proposals(borrow(model.rpn.head, layers), settings.proposals, probe.most_cells, graph.nms_rounds, bulk)
    pooling: nn.Module = GatherPooler(settings.pooler, probe.scales, frames.batch.max, bulk)
    if graph.roi_align == "native":
        pooling = NativePooler(settings.pooler, probe.scales)
    scorer = (settings.detections, proposals.count, probe.classes, to_input)
    return StaticFasterRCNN(
        preprocess,
        borrow(model.backbone, layers),
        proposals,
        pooling,
        BoxHead(model.roi_heads.box_head, model.roi_heads.box_predictor, probe.feature_channels, layers),
        Detections(*scorer, graph.candidates, graph.nms_rounds, bulk)
        if graph.nms == "matrix"
        else PluginInputs(*scorer),
        probe.pooled_levels,
    ).eval()


def _check_settings(settings: Settings, target: GraphForm) -> None:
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
    if settings.pooler.sampling_ratio <= 0 and target.graph.roi_align != "native":
        raise UnsupportedModelError(
            f"The pooler's sampling_ratio is {settings.pooler.sampling_ratio}, so its sample count depends on each "
            "box, and that has no static form. Use graph.roi_align: native (classic TensorRT only), or give the model "
            "a sampling_ratio of 2 and check its accuracy."
        )


def _check_tensor_sizes(wrapper: StaticFasterRCNN, settings: Settings, contract: Contract, probe: Probe) -> None:
    proposals, detections = wrapper.proposals, wrapper.detections
    per_image = {
        "the input": math.prod(contract.profile()["images"][2][1:]) if contract.input.size else 0,
        "the backbone": probe.largest_activation,
        "proposal suppression": proposals.levels * proposals.per_level**2,
        "pooling": proposals.count * math.prod(settings.pooler.output_size) * probe.feature_channels,
        "the box head": proposals.count * probe.classes * 4,
        "detection suppression": detections.budget**2 if isinstance(detections, Detections) else 0,
    }
    stage, elements = max(per_image.items(), key=lambda item: item[1])
    if elements * contract.input.batch.max > MAX_TENSOR_ELEMENTS:
        fits = MAX_TENSOR_ELEMENTS // elements
        raise InputError(
            f"At batch {contract.input.batch.max}, {stage} needs a tensor past TensorRT's limit of 2^31 elements. "
            + (f"Set input.batch to {fits} or less." if fits else "Lower the image size or the model's counts.")
        )

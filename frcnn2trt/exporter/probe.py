"""Learning a model's shapes, and that its parts fit together, from tensors that hold no data."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torchvision.models.detection import FasterRCNN

from frcnn2trt.base.errors import InputError, UnsupportedModelError, describe
from frcnn2trt.exporter.fingerprint import Fingerprint
from frcnn2trt.spec.config import MAX_CHANNELS, MAX_COUNT, GraphForm
from frcnn2trt.spec.sizes import Resize
from frcnn2trt.static.copying import private_copy
from frcnn2trt.static.settings import Settings
from frcnn2trt.static.wrapper import as_levels


@dataclass(frozen=True)
class Probe:
    channels: int
    feature_channels: int
    classes: int
    level_names: list[str]
    pooled_levels: list[str]
    scales: list[float]
    most_cells: int  # of any level, at the largest input
    largest_activation: int  # elements per image, at the largest input
    fingerprint: str


def probe_model(model: FasterRCNN, settings: Settings, resize: Resize, target: GraphForm) -> Probe:
    channels = _input_channels(model, settings)
    usual = resize.resized(target.input.size) if target.input.size else resize.usual
    largest = resize.padded(usual) if target.input.size else resize.padded_range().max
    model = private_copy(model)
    fingerprint = Fingerprint(model)
    sizes: list[int] = []
    for layer in model.backbone.modules():
        layer.register_forward_hook(lambda _, __, out: sizes.append(out.numel()) if isinstance(out, Tensor) else None)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), fingerprint:
            at_size = {
                size: as_levels(model.backbone(torch.empty(1, channels, *size)))
                for size in sorted({largest, resize.padded(usual)})
            }
            features = at_size[resize.padded(usual)]
            objectness, _ = model.rpn.head(list(features.values()))
            width = next(iter(features.values())).shape[1]
            pooled = torch.empty(2, width, *settings.pooler.output_size)
            logits, _ = model.roi_heads.box_predictor(model.roi_heads.box_head(pooled))
    except Exception as error:  # the user's layers can raise anything
        raise UnsupportedModelError(
            f"The model's layers do not run on a {largest[0]}×{largest[1]} placeholder image: {describe(error)}. "
            "Check that they fit together, and that none branches on its input's values."
        ) from error
    _check_anchors(settings, len(features), objectness[0].shape[1])
    pooled_levels = [name for name in features if name in settings.pooler.featmap_names]
    if not pooled_levels:
        raise InputError(f"The pooler reads {settings.pooler.featmap_names}, but the backbone gives {list(features)}.")
    # torchvision infers the scales from the unpadded height, once, and keeps them.
    scales = model.roi_heads.box_roi_pool.scales or [
        2.0 ** round(math.log2(features[name].shape[2] / usual[0])) for name in pooled_levels
    ]
    if scales[0] < scales[-1]:
        raise UnsupportedModelError("The backbone lists its levels coarsest first. torchvision needs the finest first.")
    cells = [level.shape[2] * level.shape[3] for level in at_size[largest].values()]
    largest_activation = max(*sizes, sum(cells) * width)
    return Probe(
        channels=channels,
        feature_channels=width,
        classes=logits.shape[1],
        level_names=list(features),
        pooled_levels=pooled_levels,
        scales=list(scales),
        most_cells=MAX_COUNT if resize.keeps_size and not target.input.size else max(cells),
        largest_activation=largest_activation,
        fingerprint=fingerprint.digest.hexdigest(),
    )


def _input_channels(model: FasterRCNN, settings: Settings) -> int:
    stem = next((layer for layer in model.backbone.modules() if isinstance(layer, nn.Conv2d)), None)
    means, deviations = len(settings.image_mean), len(settings.image_std)
    channels = stem.in_channels if stem is not None and stem.in_channels <= MAX_CHANNELS else means
    if channels > MAX_CHANNELS:
        raise InputError(f"The model takes {channels} channels, and the limit is {MAX_CHANNELS}.")
    if {means, deviations} - {1, channels}:
        raise InputError(
            f"The backbone takes {channels} channel(s), but image_mean has {means} value(s) and image_std "
            f"{deviations}. Set both in model.options, with one value for each channel."
        )
    return channels


def _check_anchors(settings: Settings, levels: int, per_cell: int) -> None:
    counts = [len(anchors) for anchors in settings.proposals.cell_anchors]
    if counts != [per_cell] * levels:
        raise InputError(
            f"The anchors do not fit the model. It has {levels} feature level(s) with {per_cell} anchor(s) per "
            f"location, but the anchors give {len(counts)} level(s) with {counts}. Give model.anchors.sizes one list "
            f"for each level, so that its sizes × the aspect ratios make {per_cell}."
        )

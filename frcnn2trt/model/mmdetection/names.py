"""What MMDetection calls each layer."""

from collections.abc import Callable

from torch import nn

from frcnn2trt.model.imported.weights import Renaming, renamed
from frcnn2trt.static.description import Description

# The EMA hooks of 2.x keep a second copy of each weight, and some losses keep counts.
NOT_WEIGHTS = r"ema_\w+|.*\.loss_\w+\.\w+"
CAUSES = (
    (r"backbone\.", "another backbone (model.backbone)"),
    (r"neck\.", "another FPN (model.neck)"),
    (r"rpn_head\.rpn_conv", "other convolutions in the RPN (model.rpn_head)"),
    (r"rpn_head\.", "another number of anchors per location (model.rpn_head.anchor_generator)"),
    (r"roi_head\.bbox_head\.shared", "another box head (model.roi_head.bbox_head)"),
    (r"roi_head\.bbox_head\.fc_cls", "another number of classes (model.roi_head.bbox_head.num_classes)"),
    (r"roi_head\.bbox_head\.fc_reg", "another model.roi_head.bbox_head.reg_class_agnostic"),
    (r"roi_head\.mask_head\.", "another mask head, or none (model.roi_head.mask_head)"),
    (r"bbox_head\.", "MMDetection 1.x, or as a one-stage detector"),
    (r"", "layers of its own, which cannot be converted"),
)


def layer_names(description: Description) -> Callable[[str, nn.Module], str]:
    box_head = "roi_head.bbox_head"
    mask_head = "roi_head.mask_head"
    has_one_rpn_conv = len(list(description.rpn_head.get_submodule("conv").children())) == 1
    linears = [name for name, layer in description.boxes.head.named_children() if isinstance(layer, nn.Linear)]
    # {kind} stands for conv, bn or gn.
    renamings: list[Renaming] = [
        (r"backbone\.body\.(.*)(?:conv|bn)(\d)", r"backbone.\1{kind}\2"),
        (r"backbone\.body\.(.*)", r"backbone.\1"),
        (r"backbone\.fpn\.inner_blocks\.(\d)\.\d", r"neck.lateral_convs.\1.{kind}"),
        (r"backbone\.fpn\.layer_blocks\.(\d)\.\d", r"neck.fpn_convs.\1.{kind}"),
        (r"rpn\.head\.conv\.(\d+)\.0", "rpn_head.rpn_conv" if has_one_rpn_conv else r"rpn_head.rpn_conv.\1.conv"),
        (r"rpn\.head\.cls_logits", "rpn_head.rpn_cls"),
        (r"rpn\.head\.bbox_pred", "rpn_head.rpn_reg"),
        (r"roi_heads\.box_head\.(\d+)\.\d", box_head + r".shared_convs.\1.{kind}"),
        (r"roi_heads\.box_head\.(\w+)", lambda match: f"{box_head}.shared_fcs.{linears.index(match[1])}"),
        (r"roi_heads\.box_predictor\.cls_score", f"{box_head}.fc_cls"),
        (r"roi_heads\.box_predictor\.bbox_pred", f"{box_head}.fc_reg"),
        (r"roi_heads\.mask_head\.(\d+)\.\d", mask_head + r".convs.\1.{kind}"),
        (r"roi_heads\.mask_predictor\.conv5_mask", f"{mask_head}.upsample"),
        (r"roi_heads\.mask_predictor\.mask_fcn_logits", f"{mask_head}.conv_logits"),
    ]

    def layer_name(name: str, layer: nn.Module) -> str:
        norm = "gn" if isinstance(layer, nn.GroupNorm) else "bn"
        return renamed(name, renamings).format(kind=norm if hasattr(layer, "eps") else "conv")

    return layer_name

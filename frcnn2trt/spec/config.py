"""The config's schema. It imports no torch, so mistakes are reported at once."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from frcnn2trt.base.errors import suggest
from frcnn2trt.spec.architectures import ARCHITECTURES, STOCK_ARCHITECTURES

MAX_SIDE = 8192
MAX_BATCH = 64
MAX_CHANNELS = 32
MAX_COUNT = 16384
MAX_ROUNDS = 255
MAX_POOLING_CELLS = 1024
DEFAULT_MAP_DROP = 0.005

BACKEND_TITLES = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}
FRAMEWORK_TITLES = {"detectron2": "detectron2", "mmdetection": "MMDetection"}
# Keys that reshape a named architecture. A factory or a pickled model brings its own structure.
STRUCTURE_KEYS = ("channels", "fpn_layers", "pooler", "head_width", "mask_head", "keypoint_head")
# Another framework's own config says all of this.
_TORCHVISION_KEYS = (*STRUCTURE_KEYS, "anchors", "batch_norm_eps", "loader_normalize", "color", "pooled_levels")
GRAPH_SHAPING_KEYS = (
    *("architecture", "options", *STRUCTURE_KEYS, "anchors", "batch_norm_eps"),
    *("resize", "loader_normalize", "color", "proposal_levels", "pooled_levels", "framework"),
    *("fpn_channels", "rpn_channels", "hidden_channels"),
)
PATH_KEYS = (
    ("model", "weights"),
    ("model", "factory"),
    ("model", "framework_config"),
    ("model", "slimmed_from"),
    ("calibration", "images"),
    ("engine", "timing_cache"),
)
# The keywords of torchvision's that can be set on a model that is already built.
ADJUSTABLE_OPTIONS = (
    *("min_size", "max_size", "fixed_size", "size_divisible", "image_mean", "image_std"),
    *("rpn_pre_nms_top_n_test", "rpn_post_nms_top_n_test", "rpn_nms_thresh", "rpn_score_thresh"),
    *("box_score_thresh", "box_nms_thresh", "box_detections_per_img"),
)


_FORMAT_2_GRAPH_KEYS = {
    "nms_rounds",
    "candidates",
    "undecided",
    "exact_output",
    "roi_align",
    "nms",
    "leave_out",
    "also_output",
}


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {str(value).lower()}")
    return value


def _at(values: Any, dotted_key: str) -> Any:
    for key in dotted_key.split("."):
        values = values.get(key) if isinstance(values, dict) else None
    return values


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", ""), path.expanduser()).absolute()


AnyCase = BeforeValidator(_lower)
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value)
Whole = Annotated[int, BeforeValidator(_not_a_bool)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, BeforeValidator(_not_a_bool), Field(ge=0, le=1)]
Side = Annotated[Whole, Field(ge=1, le=MAX_SIDE)]
Count = Annotated[Whole, Field(ge=1, le=MAX_COUNT)]
BatchSize = Annotated[Whole, Field(ge=1, le=MAX_BATCH)]
Size = tuple[Side, Side]
Positives = Annotated[list[Positive], Field(min_length=1)]
Widths = Annotated[list[Count], Field(min_length=1)]
Levels = Annotated[list[Annotated[Whole, Field(ge=0)]], Field(min_length=1)]
PoolSize = Annotated[Whole, Field(ge=1, le=64)]
ConfigPath = Annotated[Path, AfterValidator(_beside_config)]
Precision = Literal["fp32", "fp16", "int8"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if data is None:  # a heading whose keys are all commented out
            return {}
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return data


class Anchors(Section):
    sizes: list[Positives] = Field(min_length=1)
    aspect_ratios: Positives | Annotated[list[Positives], Field(min_length=1)] = [0.5, 1.0, 2.0]

    @model_validator(mode="after")
    def _a_list_for_each_level(self) -> "Anchors":
        if len(self.ratios_by_level) != len(self.sizes):
            raise ValueError(f"aspect_ratios needs one list for all levels, or {len(self.sizes)} as sizes has")
        return self

    @property
    def ratios_by_level(self) -> list[list[float]]:
        ratios: Any = self.aspect_ratios
        return ratios if isinstance(ratios[0], list) else [ratios] * len(self.sizes)

    @property
    def per_location(self) -> int:
        return len(self.sizes[0]) * len(self.ratios_by_level[0])


class MaskHeadConfig(Section):
    layers: Widths = [256] * 4
    hidden: Count = 256
    batch_norm: bool = False
    pool_size: PoolSize = 14


class KeypointHeadConfig(Section):
    count: Annotated[Whole, Field(ge=1, le=1024)] = 17
    layers: Widths = [512] * 8
    pool_size: PoolSize = 14


class Normalisation(Section):
    mean: Annotated[list[FiniteFloat], OneOrMany, Field(min_length=1)]
    std: Annotated[Positives, OneOrMany]


class Pooler(Section):
    output_size: PoolSize = 7
    sampling_ratio: Annotated[Whole, Field(le=16)] = 2


class Options(Section):
    """torchvision's keywords. FasterRCNN swallows those it does not know, so they are checked here."""

    num_classes: Annotated[Count, Field(ge=2)] | None = None
    num_keypoints: Count | None = None
    min_size: Side | Annotated[list[Side], Field(min_length=1)] | None = None
    max_size: Side | None = None
    fixed_size: Size | None = None
    size_divisible: Side | None = None
    image_mean: Annotated[list[FiniteFloat], OneOrMany] | None = None
    image_std: Annotated[list[Positive], OneOrMany] | None = None
    rpn_pre_nms_top_n_test: Count | None = None
    rpn_post_nms_top_n_test: Count | None = None
    rpn_nms_thresh: Share | None = None
    rpn_score_thresh: Share | None = None
    box_score_thresh: Share | None = None
    box_nms_thresh: Share | None = None
    box_detections_per_img: Count | None = None
    bbox_reg_weights: tuple[Positive, Positive, Positive, Positive] | None = None
    # These matter only in training. They are accepted so that a training script's options can be pasted.
    rpn_pre_nms_top_n_train: Whole | None = None
    rpn_post_nms_top_n_train: Whole | None = None
    rpn_fg_iou_thresh: Share | None = None
    rpn_bg_iou_thresh: Share | None = None
    rpn_batch_size_per_image: Whole | None = None
    rpn_positive_fraction: Share | None = None
    box_fg_iou_thresh: Share | None = None
    box_bg_iou_thresh: Share | None = None
    box_batch_size_per_image: Whole | None = None
    box_positive_fraction: Share | None = None


class ModelConfig(Section):
    architecture: Annotated[str | None, AnyCase] = None
    factory: str | None = None
    framework: Annotated[Literal["detectron2", "mmdetection"] | None, AnyCase] = None
    framework_config: ConfigPath | None = None
    weights: str = Field(min_length=1)
    weights_key: str | None = None
    trust_pickle: bool = False
    classes: Annotated[list[str], Field(min_length=1)] | None = None
    options: dict[str, Any] = {}
    channels: Annotated[Whole, Field(ge=1, le=MAX_CHANNELS)] | None = None
    fpn_layers: Annotated[list[Literal[1, 2, 3, 4]], Field(min_length=1)] | None = None
    anchors: Anchors | None = None
    pooler: Pooler | None = None
    head_width: Count | None = None
    fpn_channels: Count | None = None
    rpn_channels: Count | None = None
    hidden_channels: dict[str, Count] | None = None  # by layer name
    slimmed_from: ConfigPath | None = None
    batch_norm_eps: Annotated[float, Field(ge=0, le=1)] | None = None
    mask_head: MaskHeadConfig | None = None
    keypoint_head: KeypointHeadConfig | None = None
    resize: bool | None = None
    loader_normalize: Normalisation | None = None
    color: Annotated[Literal["rgb", "bgr"] | None, AnyCase] = None
    assumed: Annotated[dict[str, Any], BeforeValidator(lambda values: values or {})] = {}
    proposal_levels: Levels | None = None
    pooled_levels: Levels | None = None

    @field_validator("architecture")
    @classmethod
    def _known_architecture(cls, name: str | None) -> str | None:
        if name is not None and name not in ARCHITECTURES:
            raise ValueError(f"unknown architecture {name!r}. {suggest(name, ARCHITECTURES)}")
        return name

    @field_validator("factory")
    @classmethod
    def _locate_factory(cls, factory: str | None, info: ValidationInfo) -> str | None:
        if factory is None:
            return None
        source, _, function = factory.rpartition(":")
        if not source or not function.isidentifier():
            raise ValueError(f"expected my_model.py:build or my.module:build, got {factory!r}")
        return f"{_beside_config(Path(source), info)}:{function}" if source.endswith(".py") else factory

    @field_validator("weights")
    @classmethod
    def _locate_weights(cls, weights: str, info: ValidationInfo) -> str:
        if weights.lower() == "random":
            return "random"
        if name := re.fullmatch(r"(?:\w+_Weights\.)?(DEFAULT|COCO_V\d+)", weights, re.IGNORECASE):
            return name[1].upper()
        return str(_beside_config(Path(weights), info))

    @field_validator("options", mode="before")
    @classmethod
    def _check_options(cls, options: Any, info: ValidationInfo) -> Any:
        """A factory may take options of its own, and those pass unchecked."""
        if not isinstance(options, dict):
            return {} if options is None else options
        own = {key: value for key, value in options.items() if key not in Options.model_fields}
        own = own if info.data.get("factory") else {}
        torchvisions = Options.model_validate({key: value for key, value in options.items() if key not in own})
        return torchvisions.model_dump(exclude_none=True) | own

    @model_validator(mode="after")
    def _one_source(self) -> "ModelConfig":
        if self.framework:
            return self._fits_framework(FRAMEWORK_TITLES[self.framework])
        if self.framework_config:
            raise ValueError("framework_config needs framework: detectron2 or mmdetection")
        if self.classes and len(self.classes) < 2:
            raise ValueError("classes needs at least 2 names, of which the first is the background")
        if self.architecture and self.factory:
            raise ValueError("give architecture or factory, not both")
        if not (self.architecture or self.factory or (self.trust_pickle and self.checkpoint)):
            raise ValueError("give architecture or factory. `frcnn2trt init CHECKPOINT` works out the architecture")
        if self.weights_name and self.architecture not in STOCK_ARCHITECTURES:
            raise ValueError(f"torchvision has {self.weights} weights only for {', '.join(STOCK_ARCHITECTURES)}")
        reshaped = [key for key in STRUCTURE_KEYS if getattr(self, key) is not None]
        if reshaped and not self.architecture:
            raise ValueError(f"{reshaped[0]} applies only to an architecture. Remove it, and set it in your own code")
        fixed = [key for key in self.options if key not in ADJUSTABLE_OPTIONS]
        if fixed and not (self.architecture or self.factory):
            raise ValueError(f"a pickled model's {fixed[0]} cannot be changed. Remove it, or name its architecture")
        return self

    def _fits_framework(self, title: str) -> "ModelConfig":
        if self.architecture or self.factory:
            raise ValueError("give one of framework, architecture and factory")
        if self.weights_name:
            raise ValueError(f"{self.weights} names torchvision's weights. Give the path of a {title} checkpoint")
        if not self.framework_config and (self.framework == "detectron2" or not self.checkpoint):
            raise ValueError(f"give framework_config, the path of the model's {title} config")
        foreign = [key for key in _TORCHVISION_KEYS if getattr(self, key) is not None]
        foreign += [f"options.{key}" for key in self.options if key not in ADJUSTABLE_OPTIONS]
        if foreign:
            raise ValueError(f"{foreign[0]} is for torchvision's models. Remove it, and set it in the {title} config")
        return self

    @property
    def still_assumed(self) -> list[str]:
        """The keys that have the value which `init` guessed for them."""
        values = self.model_dump(mode="json")
        return [key for key, guess in self.assumed.items() if _at(values, key) == guess]

    @property
    def checkpoint(self) -> Path | None:
        return Path(self.weights) if Path(self.weights).is_absolute() else None

    @property
    def weights_name(self) -> str | None:
        return None if self.checkpoint or self.weights == "random" else self.weights


class Batch(Section):
    min: BatchSize
    opt: BatchSize
    max: BatchSize

    @model_validator(mode="before")
    @classmethod
    def _one_number(cls, data: Any) -> Any:
        return data if isinstance(data, dict | Batch) else {"min": data, "opt": data, "max": data}

    @model_validator(mode="after")
    def _ordered(self) -> "Batch":
        if not self.min <= self.opt <= self.max:
            raise ValueError(f"expected min <= opt <= max, got {self.min}, {self.opt}, {self.max}")
        return self

    @property
    def fixed(self) -> bool:
        return self.min == self.max

    def __str__(self) -> str:
        return str(self.max) if self.fixed else f"{self.min} to {self.max}"


class InputConfig(Section):
    size: Size | None  # None is `any`
    batch: Batch = Batch(min=1, opt=1, max=1)
    dtype: Annotated[Literal["float32", "uint8"], AnyCase] = "float32"
    layout: Annotated[Literal["nchw", "nhwc"], AnyCase] = "nchw"
    color: Annotated[Literal["rgb", "bgr"], AnyCase] = "rgb"
    bit_depth: Annotated[Whole, Field(ge=8, le=16)] | None = None

    @field_validator("size", mode="before")
    @classmethod
    def _any_or_pair(cls, size: Any) -> Any:
        if _lower(size) == "any":
            return None
        if not isinstance(size, list | tuple) or len(size) != 2:
            raise ValueError(f"expected [height, width] or any, got {size!r}")
        return size

    @field_serializer("size")
    def _spell_any(self, size: Size | None) -> Any:
        return size or "any"

    @model_validator(mode="after")
    def _camera_needs_a_size(self) -> "InputConfig":
        if self.size is None and (self.dtype, self.layout, self.color) != ("float32", "nchw", "rgb"):
            raise ValueError("uint8, nhwc and bgr need a fixed size: [height, width]")
        return self


class GraphConfig(Section):
    nms_rounds: Annotated[Whole, Field(ge=1, le=MAX_ROUNDS)] = 33
    candidates: Count | None = None
    undecided: Count | None = None
    pooling_cells: Annotated[Whole, Field(ge=1, le=MAX_POOLING_CELLS)] | None = None
    exact_output: bool = False
    roi_align: Annotated[Literal["gather", "native"], AnyCase] = "gather"
    nms: Annotated[Literal["matrix", "efficientnms"], AnyCase] = "matrix"
    leave_out: Annotated[list[Annotated[Literal["masks", "keypoints"], AnyCase]], OneOrMany] = []
    also_output: Annotated[list[Annotated[Literal["probabilities", "features"], AnyCase]], OneOrMany] = []

    def as_exported(self) -> dict[str, Any]:
        """What a graph records of this section. Keys newer than format 2 are left out while at their default."""
        return self.model_dump(include=_FORMAT_2_GRAPH_KEYS | set(self.model_dump(exclude_defaults=True)))

    @field_validator("nms_rounds")
    @classmethod
    def _odd(cls, rounds: int) -> int:
        if rounds % 2 == 0:
            raise ValueError(f"must be odd, since an even number can leave duplicate boxes. Use {rounds + 1}")
        return rounds

    @model_validator(mode="after")
    def _plugin_has_no_budgets(self) -> "GraphConfig":
        if self.nms == "efficientnms" and (self.exact_output or self.candidates):
            raise ValueError("exact_output and candidates need nms: matrix. The plugin has neither")
        return self


class SizeRange(Section):
    min: Size
    opt: Size
    max: Size

    @model_validator(mode="after")
    def _ordered(self) -> "SizeRange":
        if not all(low <= best <= high for low, best, high in zip(self.min, self.opt, self.max, strict=True)):
            raise ValueError("expected min <= opt <= max, in height and in width")
        return self


class EngineConfig(Section):
    backend: Annotated[Literal["auto", "tensorrt", "rtx"], AnyCase] = "auto"
    workspace_mb: Annotated[Whole, Field(ge=1, le=2**20)] | None = None
    optimization_level: Annotated[Whole, Field(ge=0, le=5)] = 3
    timing_cache: ConfigPath | None = None
    targets: list[Annotated[Literal["sm75", "sm80", "sm86", "sm89", "sm120", "sm121", "current"], AnyCase]] = []
    size: SizeRange | None = None
    time_limit_s: Annotated[Whole, Field(ge=1, le=10**6)] | None = None

    @field_validator("targets", mode="before")
    @classmethod
    def _not_for_rtx(cls, targets: Any) -> Any:
        for target in targets if isinstance(targets, list) else ():
            if re.fullmatch(r"sm(5\d|6\d|70|72|87|90|10\d|11\d)", str(target).lower()):
                raise ValueError(
                    f"TensorRT-RTX does not build for {target}, so that GPU needs classic TensorRT. Remove "
                    "engine.targets, run `frcnn2trt export` here, and `frcnn2trt build-engine DIR` on that machine"
                )
        return targets


class CalibrationConfig(Section):
    images: ConfigPath | None = None


class GraphForm(Section):
    """The settings that shape a graph."""

    input: InputConfig
    precision: Annotated[Precision, AnyCase] = "fp32"
    graph: GraphConfig = GraphConfig()


class Target(GraphForm):
    """What to turn a model into: the config without its `model` section."""

    engine: EngineConfig = EngineConfig()
    calibration: CalibrationConfig = CalibrationConfig()

    @model_validator(mode="after")
    def _sections_agree(self) -> "Target":
        if self.precision == "int8" and self.calibration.images is None:
            raise ValueError("precision int8 needs calibration.images: a folder of pictures like those you will run on")
        if self.engine.size and self.input.size:
            raise ValueError("engine.size narrows input.size: any. With a fixed input.size, remove it")
        return self


class Config(Target):
    model: ModelConfig

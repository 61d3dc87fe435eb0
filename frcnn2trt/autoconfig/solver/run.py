"""The solver's two uses: writing `init`'s config from a results file, and finding a wrong setting for `verify`."""

from dataclasses import dataclass
from typing import Any

import torch

from frcnn2trt.autoconfig.draft import ASSUMED, ESTIMATED, READ, SOLVED, Draft
from frcnn2trt.autoconfig.solver.cutoffs import CutoffSearch
from frcnn2trt.autoconfig.solver.distance import Distances, Example
from frcnn2trt.autoconfig.solver.search import EXACT, Search
from frcnn2trt.autoconfig.solver.settings import Settings
from frcnn2trt.base.errors import counted
from frcnn2trt.base.progress import Progress, Stage
from frcnn2trt.exporter.eager import to_tensor
from frcnn2trt.judge.expected import Rounding
from frcnn2trt.judge.tolerances import TOLERANCES, Tolerance
from frcnn2trt.model.build import BuiltModel
from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.model_config import ModelConfig
from frcnn2trt.static.wrapper import as_levels
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.expected import as_recording

_MOST_IMAGES = 8
_REPRODUCED = 0.97  # of the detections, where the file is exact
_REPRODUCED_THROUGH_NOISE = 0.8
_TRUNCATED = 2  # times as far as rounding: whole pixels are often cut off, and not rounded
# Any change of these moves every box, so a file that is reproduced bears them out.
_ALWAYS_SHOWN = (
    *("anchors.sizes", "anchors.aspect_ratios", "options.image_mean", "options.image_std", "loader_normalize"),
    *("color", "pooler.sampling_ratio", "pooled_levels", "batch_norm_eps", "options.fixed_size"),
)


@dataclass(frozen=True)
class _Problem:
    distances: Distances
    start: Settings
    search: Search
    level_names: list[str]
    rounding: Tolerance
    is_coarse: bool  # its boxes are in whole pixels

    @staticmethod
    def of(built: BuiltModel, config: ModelConfig, contract: Contract, evidence: Evidence, stage: Stage) -> "_Problem":
        assert evidence.expected is not None
        assert evidence.files is not None
        file, _ = as_recording(evidence.expected, contract, evidence.dataset.annotations if evidence.dataset else None)
        with_rows = evidence.files.named(name for name, found in file.found.items() if len(found["scores"]))
        examples = [
            Example(name, to_tensor(frame, contract), file.found[name])
            for name, frame in with_rows.spread(_MOST_IMAGES).read(contract.pixels)
        ]
        file_rounding = Rounding.of(file)
        distances = Distances(built.description, examples, file_rounding, stage)
        with torch.no_grad():
            blank = torch.zeros(
                1, contract.channels, *contract.resize.padded(contract.resize.resized(examples[0].size))
            )
            level_names = list(as_levels(distances.model.backbone(blank)))
        start = Settings.of(built, contract.channels, level_names)
        search = Search(distances, start, level_names, _adjustable(built, config))
        return _Problem(
            distances, start, search, level_names, file_rounding.tolerance(file), file_rounding.box_step == 1
        )


def solve_settings(
    draft: Draft, built: BuiltModel, config: ModelConfig, contract: Contract, evidence: Evidence, progress: Progress
) -> None:
    """Change `draft`, whose model is `built`, so that it gives the evidence's results file."""
    with progress.stage("Solve") as stage:
        problem = _Problem.of(built, config, contract, evidence, stage)
        settings = problem.search.solve()
        is_exact = problem.search.distance(settings) <= EXACT * (_TRUNCATED if problem.is_coarse else 1)
        # Another decoder or a GPU moves boxes about as far as INT8 does.
        tolerance = problem.rounding if is_exact else problem.rounding.plus(TOLERANCES["int8"])
        cutoffs = CutoffSearch(problem.distances, settings, tolerance)
        cutoffs.solve()
        share = cutoffs.share_matched()
        within = "to within its rounding" if is_exact else f"to within {tolerance.box_share:.0%} of their size"
        images = counted(len(problem.distances.examples), "image")
        stage.result = f"{share:.1%} of the detections in {images} match the file, {within}"
    values = settings.config_values(problem.start, problem.level_names)
    values |= {f"options.{name}": value for name, value in cutoffs.options.items() if value != cutoffs.own[name]}
    shown = {*_ALWAYS_SHOWN, *_size_keys_shown(settings, problem), *(f"options.{name}" for name in cutoffs.confirmed)}
    is_solved = is_exact and share >= _REPRODUCED
    _write_down(draft, values, shown, SOLVED if is_solved else ESTIMATED, progress)
    if cutoffs.options["box_score_thresh"] > cutoffs.own["box_score_thresh"]:
        progress.notice("box_score_thresh is where the file's scores end. Lower it if you cut only the file there.")
    if not is_solved:
        progress.notice(_shortcoming(share, is_exact, problem))


def wrong_settings(
    built: BuiltModel, config: ModelConfig, contract: Contract, evidence: Evidence, stage: Stage
) -> dict[str, Any]:
    """The keys under `model`, with their values, that would bring this config far nearer to the results file."""
    problem = _Problem.of(built, config, contract, evidence, stage)
    nearest = problem.search.look_nearby()
    if nearest == problem.start or not problem.distances.is_clearly_nearer(nearest, problem.start):
        return {}
    return nearest.config_values(problem.start, problem.level_names)


def _adjustable(built: BuiltModel, config: ModelConfig) -> set[str]:
    """Another framework's config says all of these itself."""
    if built.user is None:
        return set()
    return {"anchors", "color", "pooled_levels", "batch_norm_eps", *(["sampling_ratio"] if config.architecture else [])}


def _size_keys_shown(settings: Settings, problem: _Problem) -> set[str]:
    """A limit is shown only by an image on which it binds."""
    resize = settings.inputs.resize
    sizes = {each.size for each in problem.distances.examples}
    if resize.keeps_size:  # with one size of image, a min_size that equals its short side would do as well
        return {"resize"} if len({min(size) for size in sizes}) > 1 else set()
    by_short_side = {resize.min_size / min(size) <= resize.max_size / max(size) for size in sizes}
    return {"resize", *("options.min_size" if each else "options.max_size" for each in by_short_side)}


def _write_down(draft: Draft, values: dict[str, Any], shown: set[str], origin: str, progress: Progress) -> None:
    if overruled := [key for key in values if draft.origins.get(key) == READ and draft.values[key] != values[key]]:
        progress.notice(
            f"The predictions contradict the checkpoint's own {', '.join(overruled)}. The config follows them."
        )
    draft.set({key: value for key, value in values.items() if draft.values.get(key) != value}, ASSUMED)
    for key in shown:
        if draft.origins.get(key) == ASSUMED and (origin == SOLVED or key in values):
            draft.origins[key] = origin
    if draft.values.get("resize") is False:
        draft.remove("options.min_size", "options.max_size")


def _shortcoming(share: float, is_exact: bool, problem: _Problem) -> str:
    if is_exact:
        return (
            f"These settings give the file's boxes, but only {share:.0%} of the detections match. Your code may filter "
            "or merge them after the model, or use a value a little off those that were tried."
        )
    pixels = problem.distances.pixels_apart(problem.search.best)
    nearness = f"{share:.0%} of its detections match, and boxes are typically {pixels:.2g} px apart"
    if share >= _REPRODUCED_THROUGH_NOISE:
        return (
            f"No settings reproduce the file exactly: {nearness}. A GPU or another JPEG decoder may be the cause, and "
            "`convert --expected` tests that."
        )
    return (
        f"No settings that were tried reproduce the file. With the nearest, {nearness}. Check that it is from this "
        "checkpoint and these images. If your code crops or pads them, pass the images that the model saw."
    )

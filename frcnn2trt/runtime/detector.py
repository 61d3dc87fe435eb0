"""A converted model that is called like the torchvision one."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np

from frcnn2trt.base.batching import batches
from frcnn2trt.base.errors import InputError, counted
from frcnn2trt.base.progress import QUIET, Progress
from frcnn2trt.data.video import VideoFrame, VideoReader
from frcnn2trt.runtime.feed import Feed, make_feed, padded_size, read_outputs, scale_of
from frcnn2trt.runtime.inputs import MinScore, above, checked_images, image_size, looks_unscaled, thresholds_by_label
from frcnn2trt.runtime.merging import merge_tiles
from frcnn2trt.runtime.runner import Runner
from frcnn2trt.runtime.streaming import ReadAhead
from frcnn2trt.runtime.tensors import GpuFrame, as_frame, as_gpu_frame, as_tensors, device_feed, is_tensor
from frcnn2trt.runtime.tiles import Grid, Tile, Tiling, tiling_of
from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.kinds.kind import Detections
from frcnn2trt.spec.kinds.masks import paste_masks
from frcnn2trt.spec.sizes import Size

MaskForm = Literal["full", "compact"]

# How much more an image may be shrunk before a warning: than those that were verified, or else than the graph's size.
_SHRINK_PAST_VERIFIED = 2.5
_SHRINK_PAST_GRAPH = 3.5


class _Input(NamedTuple):
    frame: Any  # [H,W,C]: a NumPy array, a GpuFrame, or for tiling a StoredImage
    color: str
    tensor_device: Any  # where a tensor's results go, and None for an array

    @property
    def size(self) -> Size:
        return image_size(self.frame)

    @property
    def batch_key(self) -> tuple[str, str]:
        """Only inputs that agree in this can share a batch."""
        return self.color, str(self.frame.array.device) if isinstance(self.frame, GpuFrame) else "host"


class _Options(NamedTuple):
    thresholds: np.ndarray | None
    pastes_masks: bool
    tiling: Tiling | None


class Detector:
    """A converted model, ready to run. `frcnn2trt.load` makes one, and any number of threads may share it.

    Attributes:
        batch_size: The most images that run at once. It may be set to any size in the graph's range.
        color: The order of channels in frames, "rgb" or "bgr". Tensors are always RGB.
        contract: The graph's inputs, outputs and classes.
        why_no_engine: Why ONNX Runtime runs the graph, or None if an engine does.
    """

    def __init__(
        self,
        runner: Runner,
        contract: Contract,
        why_no_engine: str | None = None,
        progress: Progress = QUIET,
        color: str = "rgb",
        verified_scale: float | None = None,
    ) -> None:
        self.runner = runner
        self.contract = contract
        self.why_no_engine = why_no_engine
        self.progress = progress
        self.color = color
        # On a CPU a larger batch is hardly faster, and its memory grows with every image.
        self.batch_size = contract.input.batch.max if runner.on_gpu else contract.input.batch.min
        self._verified_scale = verified_scale
        self._has_warned_of_shrinking = False

    @property
    def runtime(self) -> str:
        """Either "engine" or "onnx"."""
        return self.runner.kind

    @property
    def classes(self) -> list[str]:
        """The name of each label."""
        return self.contract.classes

    @property
    def description(self) -> str:
        """What runs the graph, and why that is no engine."""
        return self.runner.title + (f", because {self.why_no_engine}" if self.why_no_engine else "")

    def __repr__(self) -> str:
        return f"<Detector: {self.description}>"

    def __call__(
        self,
        images: Iterable[Any],
        min_score: MinScore | None = None,
        masks: MaskForm | None = None,
        *,
        tile: Tile = False,
        overlap: float | None = None,
    ) -> list[dict[str, Any]]:
        """Detect objects in any number of images.

        Args:
            images: Frames [H,W,C] in the order `color`, from NumPy or any library that speaks DLPack, or RGB torch
                tensors [C,H,W]. Each is uint8, or floats in 0..1.
            min_score: The lowest score to keep: a number, or a dict by class name.
            masks: "full" gives torchvision's `masks`, [N,1,H,W]. "compact" gives `box_masks`, [N,M,M] within each box.
                The default is "full", and "compact" with `tile`.
            tile: True runs each image in overlapping tiles of the graph's size, and (height, width) in tiles of that.
            overlap: The least share of a tile's side that its neighbour also sees, from 0 to 0.9. The default is 0.25.

        Returns:
            A dict for each image, with `boxes` (x1, y1, x2, y2 in its own pixels), `labels` and `scores`, by descending
            score, and the model's other outputs. They are tensors on a tensor's own device, and otherwise NumPy arrays.

        Raises:
            InputError: An image or an option is not one of these.
            StageError: The graph failed to run, or the detector has been closed.
        """
        options = self._options(min_score, masks, tile, overlap)
        return list(self._results(checked_images(images, self.contract.channels), options))

    def stream(
        self,
        frames: Iterable[Any] | str | os.PathLike[str] | int,
        min_score: MinScore | None = None,
        masks: MaskForm | None = None,
        *,
        tile: Tile = False,
        overlap: float | None = None,
    ) -> Generator[dict[str, Any], None, None]:
        """Detect objects in frames as they come. Another thread reads a few ahead, and they run in batches.

        Args:
            frames: Any iterable of images, endless or not. Or a video file, a camera's number or a stream's address. A
                live source has its oldest frames dropped when they come too fast, and a warning counts them.
            min_score, masks, tile, overlap: As for calling the detector.

        Returns:
            A generator of the frames' results, in order. Leaving the loop over it, or its `close()`, ends the thread.

        Raises:
            InputError: An option or a frame is wrong, or the video cannot be opened or is damaged.
            StageError: The graph failed to run, or the detector has been closed.
            Exception: Whatever `frames` raises, after the results of the frames before it.
        """
        options = self._options(min_score, masks, tile, overlap)
        if isinstance(frames, str | os.PathLike | int):
            return self._stream_source(str(frames), options)
        return self._stream_images(checked_images(frames, self.contract.channels), options)

    def stream_video(
        self, video: VideoReader, tiling: Tiling | None
    ) -> Generator[tuple[VideoFrame, Detections], None, None]:
        """For `predict`: like `stream`, with each result beside its frame. It counts into `video.dropped`."""
        return self._stream_video(video, _Options(None, False, tiling))

    def detect(self, images: Sequence[Any]) -> list[Detections]:
        """Arrays for any input, with compact masks, and without the checks on it or the warnings about it."""
        return [found for _, found in self._run(map(self._input, images))]

    def detect_tiled(self, image: Any, tiling: Tiling, on_tile: Callable[[int, int], None]) -> Detections:
        """Like `detect`, for one image in tiles. `on_tile` is told how many are done, and how many there are."""
        ((_, found),) = self._run_tiled([self._input(image)], tiling, on_tile)
        return found

    def warn_if_shrunk(self, size: Size) -> None:
        """Warn, once, of an image so large that its small objects are likely to be lost."""
        if self._has_warned_of_shrinking:
            return
        if self._verified_scale:
            usual = self._verified_scale
            margin = _SHRINK_PAST_VERIFIED
        else:
            usual = scale_of(self.contract.input.size or self.contract.resize.usual, self.contract)
            margin = _SHRINK_PAST_GRAPH
        excess = usual / scale_of(size, self.contract)
        if excess > margin:
            self._has_warned_of_shrinking = True
            others = "those that the model was verified on" if self._verified_scale else "one of the model's own size"
            self.progress.notice(
                f"An image of {size[0]}×{size[1]} is shrunk {excess:.0f} times as much as {others}, so small objects "
                "may be missed. --tile, or in Python tile=True, keeps its detail."
            )

    def close(self) -> None:
        """Give back the GPU's memory, and save the kernels that TensorRT-RTX has compiled."""
        self.runner.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _options(self, min_score: MinScore | None, masks: str | None, tile: Tile, overlap: float | None) -> _Options:
        if masks not in ("full", "compact", None):
            raise InputError(f"masks must be full or compact, not {masks!r}.")
        tiling = tiling_of(tile, overlap, self.contract)
        thresholds = None if min_score is None else thresholds_by_label(min_score, self.contract)
        return _Options(thresholds, masks == "full" if masks else tiling is None, tiling)

    def _stream_images(self, images: Iterator[Any], options: _Options) -> Generator[dict[str, Any], None, None]:
        with ReadAhead(images, self.batch_size) as reader:
            for batch in reader:
                # Padding to a larger neighbour would make a frame's result depend on when it arrived.
                for _, alike in groupby(batch, image_size):
                    yield from self._results(alike, options)

    def _stream_source(self, source: str, options: _Options) -> Generator[dict[str, Any], None, None]:
        with closing(VideoReader(source)) as video, closing(self._stream_video(video, options)) as results:
            for _, found in results:
                yield found
        if video.failure:
            raise InputError(video.failure)

    def _stream_video(self, video: VideoReader, options: _Options) -> Generator[tuple[VideoFrame, Any], None, None]:
        reader = ReadAhead(video.frames(self.contract.channels, self.color), self.batch_size, video.is_live)
        try:
            with reader:
                for batch in reader:
                    yield from zip(batch, self._results([each.pixels for each in batch], options), strict=True)
        finally:
            video.dropped = reader.dropped
            if reader.dropped:
                self.progress.notice(f"Dropped {counted(reader.dropped, 'frame')} to keep up with {video.title}.")
        if video.note:
            self.progress.notice(video.note)

    def _results(self, images: Iterable[Any], options: _Options) -> Iterator[dict[str, Any]]:
        inputs = (self._warned_about(self._input(image), options.tiling) for image in images)
        for each, found in self._run_tiled(inputs, options.tiling) if options.tiling else self._run(inputs):
            if options.thresholds is not None:
                found = above(found, options.thresholds)
            if options.pastes_masks and "box_masks" in found:
                found["masks"] = paste_masks(
                    found.pop("box_masks"), found["boxes"], each.size, self.contract.mask_pasting
                )
            yield found if each.tensor_device is None else as_tensors(found, each.tensor_device)

    def _input(self, image: Any) -> _Input:
        """An image stays on a GPU if an engine is there to take it."""
        if is_tensor(image):
            frame = as_gpu_frame(image) if image.is_cuda and self.runner.on_gpu else as_frame(image)
            return _Input(frame, "rgb", image.device)
        return _Input(image if self.runner.on_gpu else as_frame(image), self.color, None)

    def _warned_about(self, image: _Input, tiling: Tiling | None) -> _Input:
        size = self.contract.input.size
        if tiling is None:
            self.warn_if_shrunk(image.size)
            if size and image.size != size:
                self.progress.notice(
                    f"Images are stretched to {size[0]}×{size[1]}. `input.size: any` keeps their shape."
                )
        if not self.contract.raw_pixels and looks_unscaled(image.frame):
            self.progress.notice("These floats look like 0..255, but the model takes 0..1. Divide them by 255.")
        return image

    def _run_tiled(
        self, inputs: Iterable[_Input], tiling: Tiling, on_tile: Callable[[int, int], None] | None = None
    ) -> Iterator[tuple[_Input, Detections]]:
        """The tiles of all the images form one sequence, so that only the last batch can be short."""
        unfinished: deque[tuple[_Input, Grid]] = deque()

        def tiles() -> Iterator[_Input]:
            for image in inputs:
                grid = Grid.over(image.size, tiling)
                unfinished.append((image, grid))
                yield from (image._replace(frame=tile) for tile in grid.cut(image.frame))

        size = self.contract.input.size
        if size and size[0] * tiling.size[1] != size[1] * tiling.size[0]:
            self.progress.notice(f"Tiles are stretched to {size[0]}×{size[1]}. A tile size of that shape avoids it.")
        per_tile: list[Detections] = []
        for _, found in self._run(tiles(), padded_size([tiling.size], self.contract)):
            per_tile.append(found)
            image, grid = unfinished[0]
            if on_tile:
                on_tile(len(per_tile), len(grid))
            if len(per_tile) == len(grid):
                unfinished.popleft()
                yield image, merge_tiles(per_tile, grid, self.contract.kinds)
                per_tile = []

    def _run(self, inputs: Iterable[_Input], padded: Size | None = None) -> Iterator[tuple[_Input, Detections]]:
        padded = padded or self.contract.input.size
        if padded is None:
            # Padding affects detections near the edge, so every part of a long list is padded as the whole would be.
            if not (inputs := list(inputs)):
                return
            padded = padded_size([each.size for each in inputs], self.contract)
        for _, alike in groupby(inputs, lambda each: each.batch_key):
            for batch in batches(alike, [self.batch_size]):
                outputs = self.runner(self._feed(batch, padded))
                if "det_exact" in outputs and not outputs["det_exact"].all():
                    self.progress.notice(
                        "A budget ran out, so boxes may be missing. `frcnn2trt verify` gives the value to set."
                    )
                yield from zip(batch, read_outputs(outputs, [each.size for each in batch], self.contract), strict=True)

    def _feed(self, batch: list[_Input], padded: Size) -> Feed:
        frames = [each.frame for each in batch]
        if isinstance(frames[0], GpuFrame):
            return device_feed(frames, self.contract, padded, batch[0].color)
        return make_feed(frames, self.contract, padded, batch[0].color)

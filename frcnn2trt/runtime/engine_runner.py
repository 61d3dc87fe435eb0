"""An engine on torch's CUDA tensors: buffers allocated once, pinned copies, and a CUDA graph."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frcnn2trt.engine.backend import Backend, gpu_name
from frcnn2trt.engine.listeners import logger_of
from frcnn2trt.errors import Frcnn2TrtError, InputError, StageError
from frcnn2trt.files import write_files

Shapes = dict[str, tuple[int, ...]]


class _Buffer:
    """Room for a tensor's largest shape, on the GPU and in pinned memory. Its address never changes."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._device = torch.empty(math.prod(shape), dtype=dtype, device="cuda")
        self._host = torch.empty(math.prod(shape), dtype=dtype, pin_memory=True)
        self.address = self._device.data_ptr()

    def upload(self, tensor: Tensor) -> None:
        if not tensor.is_cuda:
            tensor = self._host[: tensor.numel()].view(tensor.shape).copy_(tensor)
        self._device[: tensor.numel()].view(tensor.shape).copy_(tensor, non_blocking=True)

    def download(self, shape: tuple[int, ...]) -> Tensor:
        """Valid once the stream has been synchronised, and until the next download."""
        count = math.prod(shape)
        return self._host[:count].copy_(self._device[:count], non_blocking=True).view(shape)


class EngineRunner:
    """One execution context, so one call at a time. `cache_path` keeps the kernels that TensorRT-RTX compiles."""

    kind = "engine"

    def __init__(self, plan: bytes, backend: Backend, cache_path: Path | None = None) -> None:
        self.title = f"{backend} on {gpu_name()}"
        self._backend, self._cache_path, self._logger = backend, cache_path, logger_of(backend)
        self._stream = torch.cuda.Stream()
        self._runtime = backend.trt.Runtime(self._logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._cache: Any = None
        self._context: Any = None if self._engine is None else self._create_context()
        if self._context is None:
            raise StageError(f"{self.title} cannot load it: {' '.join(self._logger.take()[0])}")
        self._shapes: Shapes = {}
        self._graph: torch.cuda.CUDAGraph | None = None
        self._allocate()

    def __call__(self, feed: dict[str, Tensor]) -> dict[str, Tensor]:
        shapes = {name: tuple(tensor.shape) for name, tensor in feed.items()}
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            repeated = shapes == self._shapes
            if not repeated:
                self._set_shapes(shapes)
            for name, tensor in feed.items():
                self._buffers[name].upload(tensor)
            self._launch(repeated)
            outputs = {name: self._buffers[name].download(self._shape(name)) for name in self._outputs}
        self._stream.synchronize()
        if not repeated:
            self._save_cache()
        return {name: tensor.clone() for name, tensor in outputs.items()}

    def _create_context(self) -> Any:
        if not self._backend.is_rtx:
            return self._engine.create_execution_context()
        self._config = self._engine.create_runtime_config()
        self._config.cuda_graph_strategy = self._backend.trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self._cache = self._config.create_runtime_cache()
        self._saved = self._cache_path.read_bytes() if self._cache_path and self._cache_path.is_file() else b""
        if self._saved and not self._cache.deserialize(self._saved):
            warnings.warn(f"{self._cache_path} does not fit this GPU or version. Compiling afresh.", stacklevel=2)
        self._config.set_runtime_cache(self._cache)
        return self._engine.create_execution_context(self._config)

    def _allocate(self) -> None:
        trt, engine = self._backend.trt, self._engine
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._outputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
        self._ranges = {
            name: [tuple(shape) for shape in engine.get_tensor_profile_shape(name, 0)]
            for name in names
            if name not in self._outputs
        }
        for name, (_, _, largest) in self._ranges.items():
            self._context.set_input_shape(name, largest)
        self._buffers = {}
        for name in names:
            dtype = getattr(torch, np.dtype(trt.nptype(engine.get_tensor_dtype(name))).name)
            self._buffers[name] = _Buffer(self._shape(name), dtype)
            self._context.set_tensor_address(name, self._buffers[name].address)

    def _set_shapes(self, shapes: Shapes) -> None:
        # A captured graph belongs to the context's state at one shape.
        self._shapes, self._graph = {}, None
        for name, shape in shapes.items():
            if not self._context.set_input_shape(name, shape):
                smallest, _, largest = map(list, self._ranges[name])
                raise InputError(
                    f"The engine takes {name} from {smallest} to {largest}, but this batch is {list(shape)} once "
                    "resized and padded. Widen or remove engine.size, and build the engine again."
                )
        self._shapes = shapes

    def _launch(self, repeated: bool) -> None:
        """TensorRT must run once at a shape before it is captured. TensorRT-RTX captures its own graphs."""
        if repeated and self._graph is None and not self._backend.is_rtx:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._stream):
                self._enqueue()
            self._graph = graph
        if self._graph is None:
            self._enqueue()
        else:
            self._graph.replay()

    def _enqueue(self) -> None:
        if not self._context.execute_async_v3(self._stream.cuda_stream):
            raise StageError(f"{self.title} failed to run the engine: {' '.join(self._logger.take()[0])}")

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._context.get_tensor_shape(name))

    def _save_cache(self) -> None:
        if self._cache is None or self._cache_path is None or (data := bytes(self._cache.serialize())) == self._saved:
            return
        try:
            write_files({self._cache_path: data})
            self._saved = data
        except Frcnn2TrtError as error:  # a read-only model folder must not stop inference
            warnings.warn(f"Kernels will be compiled again at the next start. {error}", stacklevel=2)
            self._cache_path = None

"""torchvision's ways of running a model, to time ours against. Each takes images on the host and returns to it."""

import copy
import io
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN

from frcnn2trt.artefact.folder import Folder, Source
from frcnn2trt.base.errors import describe
from frcnn2trt.base.progress import Progress
from frcnn2trt.engine import cuda
from frcnn2trt.engine.installs import torch_mismatch
from frcnn2trt.experiment.benchmark import (
    Benchmark,
    Contenders,
    Frames,
    Request,
    Rivals,
    Run,
    run_benchmark,
    whole_batches,
)
from frcnn2trt.exporter import pipeline
from frcnn2trt.exporter.assemble import StaticModel
from frcnn2trt.exporter.eager import to_tensor
from frcnn2trt.exporter.forms import Forms
from frcnn2trt.runtime.feed import make_feed
from frcnn2trt.runtime.onnx_runner import open_session
from frcnn2trt.runtime.runner import Outputs, Runner
from frcnn2trt.spec.config import Config
from frcnn2trt.spec.contract import BatchRange
from frcnn2trt.static.layers import private_copy

EAGER, THEIR_ONNX = "torchvision eager", "torchvision ONNX"
EAGER_CUDA, AUTOCAST, CUDA_GRAPH = "torchvision CUDA", "torchvision autocast", "wrapper CUDA graph"


def against_torchvision(config: Config, out: Path, request: Request, progress: Progress) -> Benchmark:
    request.sizes(BatchRange(**config.input.batch.model_dump()))  # a wrong one is refused before the export
    backend = pipeline.backend_for(config) if cuda.find_gpu() else None
    prepared, artefacts = pipeline.produce(config, Folder(out), backend, progress)
    rivals = Torchvision(prepared.built.model, prepared.static)
    return run_benchmark(Source.of(Folder(out), artefacts), request, progress, rivals)


class Torchvision(Rivals):
    def __init__(self, model: FasterRCNN, static: StaticModel) -> None:
        self._model, self._static = model, static

    def on_cpu(self, batches: list[Frames]) -> Contenders:
        tensors = self._tensors(batches)
        group = Contenders({EAGER: _on_tensors(torch.inference_mode()(self._model), tensors)})
        try:
            session = open_session(torchvision_export(self._model, tensors[id(batches[0])]))
        except Exception as error:  # their exporter's failure is a result, not ours to stop at
            group.not_run[THEIR_ONNX] = describe(error)
            return group
        names = [tensor.name for tensor in session.get_inputs()]
        group.runs[THEIR_ONNX] = _on_tensors(
            lambda images: session.run(None, dict(zip(names, map(Tensor.numpy, images), strict=True))), tensors
        )
        return group

    def on_gpu(self, batches: list[Frames]) -> Contenders:
        if not torch.cuda.is_available():
            gpu = cuda.find_gpu()
            why = (torch_mismatch(gpu) or "torch cannot use this GPU") if gpu else "there is no GPU"
            return Contenders(not_run=dict.fromkeys((EAGER_CUDA, AUTOCAST, CUDA_GRAPH), why))
        model, tensors, static = private_copy(self._model).cuda(), self._tensors(batches), self._static
        group = Contenders()
        for name in (EAGER_CUDA, AUTOCAST):
            group.runs[name] = _on_tensors(partial(_eager_cuda, model, name == AUTOCAST), tensors)
        if static.contract.precision == "int8" or Forms(static.form.graph).suppression.plugin_setting:
            group.not_run[CUDA_GRAPH] = "PyTorch has no form of this graph's INT8 layers or plugin"
        else:
            group.runs[CUDA_GRAPH] = whole_batches(GraphedWrapper(static, batches[0]), static.contract).detect
        return group

    def _tensors(self, batches: list[Frames]) -> dict[int, list[Tensor]]:
        """Made beforehand, so that torchvision is timed from the form that it takes."""
        return {id(batch): [to_tensor(frame, self._static.contract) for frame in batch] for batch in batches}


def torchvision_export(model: FasterRCNN, images: list[Tensor]) -> bytes:
    """As torchvision documents it, with the TorchScript exporter: the default one fails on this model."""
    file = io.BytesIO()
    torch.onnx.export(private_copy(model), (images,), file, opset_version=17, dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()


class GraphedWrapper(Runner):
    """The static wrapper in PyTorch, captured as a CUDA graph at the shapes of `example`."""

    kind = title = CUDA_GRAPH

    def __init__(self, static: StaticModel, example: Frames) -> None:
        self._wrapper = copy.deepcopy(static.wrapper).cuda().to(memory_format=torch.channels_last)
        feed = make_feed(example, static.contract)
        self._inputs = {name: torch.from_numpy(array).cuda() for name, array in feed.items()}
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.no_grad():
            with torch.cuda.stream(stream):
                for _ in range(3):  # cuDNN and cuBLAS set themselves up on the first calls
                    self._wrapper(**self._inputs)
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                results = self._wrapper(**self._inputs)
        self._outputs = {name: results[name] for name in static.wrapper.output_names}

    def __call__(self, feed: Mapping[str, Any]) -> Outputs:
        for name, array in feed.items():
            self._inputs[name].copy_(torch.from_numpy(array))
        self._graph.replay()
        return {name: tensor.cpu().numpy() for name, tensor in self._outputs.items()}


def _on_tensors(run: Callable[[list[Tensor]], Any], tensors: dict[int, list[Tensor]]) -> Run:
    return lambda batch: run(tensors[id(batch)])


def _eager_cuda(model: FasterRCNN, autocast: bool, images: list[Tensor]) -> Any:
    with torch.inference_mode(), torch.autocast("cuda", enabled=autocast):
        found = model([image.cuda() for image in images])
    return [{name: tensor.cpu() for name, tensor in each.items()} for each in found]

"""The ways of running a model that a benchmark compares. Each takes images on the host and returns to the host."""

import copy
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN

from frcnn2trt.errors import describe
from frcnn2trt.graph.assemble import StaticModel
from frcnn2trt.runtime.detector import Detector
from frcnn2trt.runtime.feed import make_feed
from frcnn2trt.runtime.loading import Source
from frcnn2trt.runtime.onnx_runner import OnnxRunner, open_session

EAGER, THEIR_ONNX, OUR_ONNX = "torchvision eager", "torchvision ONNX", "frcnn2trt ONNX"
EAGER_CUDA, AUTOCAST, CUDA_GRAPH, ENGINE = "torchvision CUDA", "torchvision autocast", "wrapper CUDA graph", "engine"

Run = Callable[[list[Tensor]], Any]


@dataclass(frozen=True)
class Contenders:
    runs: dict[str, Run]
    not_run: dict[str, str]  # with the reason


def on_cpu(model: FasterRCNN, static: StaticModel, source: Source, example: list[Tensor]) -> Contenders:
    runs: dict[str, Run] = {EAGER: torch.inference_mode()(model)}
    not_run = {}
    try:
        session = open_session(torchvision_export(model, example))
        names = [tensor.name for tensor in session.get_inputs()]
        runs[THEIR_ONNX] = lambda images: session.run(
            None, dict(zip(names, (each.numpy() for each in images), strict=True))
        )
    except Exception as error:  # their exporter's failure is a result, not ours to stop at
        not_run[THEIR_ONNX] = describe(error)
    runs[OUR_ONNX] = Detector(OnnxRunner(source.model), static.contract).detect
    return Contenders(runs, not_run)


def on_gpu(model: FasterRCNN, static: StaticModel, source: Source, example: list[Tensor]) -> Contenders:
    if not torch.cuda.is_available():
        return Contenders({}, dict.fromkeys((EAGER_CUDA, AUTOCAST, CUDA_GRAPH, ENGINE), "there is no GPU"))
    cuda_model = copy.deepcopy(model).cuda()
    runs: dict[str, Run] = {
        EAGER_CUDA: partial(_eager_cuda, cuda_model, False),
        AUTOCAST: partial(_eager_cuda, cuda_model, True),
    }
    not_run = {}
    if static.contract.graph.nms == "matrix" and static.contract.precision != "int8":
        runs[CUDA_GRAPH] = Detector(GraphedWrapper(static, example), static.contract).detect
    else:
        not_run[CUDA_GRAPH] = "PyTorch has no form of this graph's INT8 layers or plugin"
    engine = source.open_engine()
    if isinstance(engine, str):
        not_run[ENGINE] = engine
    else:
        runs[ENGINE] = Detector(engine, static.contract).detect
    return Contenders(runs, not_run)


def torchvision_export(model: FasterRCNN, images: list[Tensor]) -> bytes:
    """As torchvision documents it, with the TorchScript exporter: the default one fails on this model."""
    file = io.BytesIO()
    torch.onnx.export(copy.deepcopy(model), (images,), file, opset_version=17, dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()


class GraphedWrapper:
    """The static wrapper in PyTorch, captured as a CUDA graph at the shapes of `example`."""

    kind = title = CUDA_GRAPH

    def __init__(self, static: StaticModel, example: list[Tensor]) -> None:
        self._wrapper = copy.deepcopy(static.wrapper).cuda().to(memory_format=torch.channels_last)
        self._inputs = {name: tensor.cuda() for name, tensor in make_feed(example, static.contract).items()}
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.no_grad():
            with torch.cuda.stream(stream):
                for _ in range(3):  # cuDNN and cuBLAS set themselves up on the first calls
                    self._wrapper(**self._inputs)
            with torch.cuda.graph(self._graph, stream=stream):
                outputs, _ = self._wrapper(**self._inputs)
        self._outputs = {spec.name: tensor for spec, tensor in zip(static.contract.outputs, outputs, strict=False)}

    def __call__(self, feed: dict[str, Tensor]) -> dict[str, Tensor]:
        for name, tensor in feed.items():
            self._inputs[name].copy_(tensor)
        self._graph.replay()
        return {name: tensor.cpu() for name, tensor in self._outputs.items()}


def _eager_cuda(model: FasterRCNN, autocast: bool, images: list[Tensor]) -> Any:
    with torch.inference_mode(), torch.autocast("cuda", enabled=autocast):
        found = model([image.cuda() for image in images])
    return [{name: tensor.cpu() for name, tensor in each.items()} for each in found]

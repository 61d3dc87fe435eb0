"""A caller's torch tensors. Whoever passes one has imported torch, so this layer never has to."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from frcnn2trt.engine.cuda import DeviceArray
from frcnn2trt.runtime.feed import Feed, channel_order, graph_size
from frcnn2trt.spec.contract import Contract
from frcnn2trt.spec.kinds.kind import Detections
from frcnn2trt.spec.sizes import Size


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_frame(tensor: Any) -> np.ndarray:
    """[C,H,W] -> a view [H,W,C], with no copy for FP32 on the CPU."""
    return tensor.detach().float().cpu().numpy().transpose(1, 2, 0)


def as_tensors(found: Detections, device: Any) -> dict[str, Any]:
    return {key: sys.modules["torch"].from_numpy(values).to(device) for key, values in found.items()}


def device_feed(tensors: Sequence[Any], contract: Contract, padded: Size) -> Feed:
    """What `make_feed` gives, made where the tensors are."""
    torch, wanted = sys.modules["torch"], contract.input
    tensors = [*tensors, *[tensors[-1]] * (wanted.batch.min - len(tensors))]
    sizes = [graph_size(tuple(each.shape[1:]), contract) for each in tensors]
    batch = torch.zeros(len(tensors), contract.channels, *padded, dtype=torch.float32, device=tensors[0].device)
    for planes, tensor, size in zip(batch, tensors, sizes, strict=True):
        image = tensor.detach().float()[None]
        if image.shape[2:] != size:
            image = torch.nn.functional.interpolate(image, size, mode="bilinear", align_corners=False)
        planes[:, : size[0], : size[1]] = image[0]
    if wanted.color == "bgr":
        batch = batch[:, channel_order(contract.channels, swap=True)]
    if wanted.dtype == "uint8":
        batch = (batch * contract.pixels.byte_divisor).round().clamp(0, 255).byte()
    batch = (batch.permute(0, 2, 3, 1) if wanted.layout == "nhwc" else batch).contiguous()
    if batch.is_cuda:  # the engine reads it on another stream
        torch.cuda.current_stream(batch.device).synchronize()
    images = DeviceArray(batch.data_ptr(), tuple(batch.shape), batch)
    return {"images": images} if wanted.size else {"images": images, "image_sizes": np.array(sizes, np.int32)}

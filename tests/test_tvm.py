"""The same file serves a static compiler."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import assert_same_detections, example_model, sample_images, torchvision_detections

# In a process of its own, because TVM and PyTorch's compiler each bring an LLVM.
COMPILE_AND_RUN = """
import sys
import numpy, onnx, tvm
from tvm.relax.frontend.onnx import from_onnx

graph, inputs, outputs = sys.argv[1:]
machine = tvm.relax.VirtualMachine(tvm.compile(from_onnx(onnx.load(graph)), target="llvm"), tvm.cpu())
results = [[each.numpy() for each in machine["main"](tvm.runtime.tensor(image[None]))] for image in numpy.load(inputs)]
numpy.savez(outputs, *(numpy.concatenate(output) for output in zip(*results)))
"""


@pytest.mark.slow
def test_tvm_compiles_the_export_and_gets_torchvisions_detections(exported, tmp_path):
    images = sample_images(3)
    np.save(tmp_path / "in.npy", torch.stack(images).numpy())
    files = [exported("single") / "model.onnx", tmp_path / "in.npy", tmp_path / "out.npz"]
    subprocess.run([sys.executable, "-c", COMPILE_AND_RUN, *files], check=True)
    found = [
        {"boxes": boxes[:count], "scores": scores[:count], "labels": labels[:count]}
        for count, boxes, scores, labels, _ in zip(*map(torch.from_numpy, np.load(files[2]).values()), strict=True)
    ]
    assert_same_detections(found, torchvision_detections(example_model(), images))

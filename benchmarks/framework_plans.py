"""The plans of detectron2's and MMDetection's ResNet-50 FPN beside torchvision's, in FP16 with random weights.

python benchmarks/framework_plans.py DETECTRON2.yaml MMDETECTION.py [HEIGHT WIDTH]

Each model is exported and built in a process of its own, whose peak memory is shown.
"""

import resource
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx

import frcnn2trt
from frcnn2trt.base.progress import QUIET
from frcnn2trt.measure.plan import Plan, plan_of
from frcnn2trt.spec.config import Config


def measure(model: dict[str, str], size: list[int]) -> tuple[Plan, float]:
    """The plan, and the peak memory in GB."""
    warnings.filterwarnings("ignore", "The weights are random")
    config = Config(model=model | {"weights": "random"}, input={"size": size}, precision="fp16")
    with tempfile.TemporaryDirectory() as folder:
        frcnn2trt.export_config(config, Path(folder, "out"))
        plan = plan_of(onnx.load(Path(folder, "out", "model.onnx")), QUIET)
    peaks = [resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return plan, sum(peaks) * 1024 / 1e9


def main(detectron2: str, mmdetection: str, height: str = "800", width: str = "1333") -> None:
    models = {
        "torchvision": {"architecture": "fasterrcnn_resnet50_fpn"},
        "detectron2": {"framework": "detectron2", "framework_config": detectron2},
        "MMDetection": {"framework": "mmdetection", "framework_config": mmdetection},
    }
    plans = {}
    for name, model in models.items():
        with ProcessPoolExecutor(1) as process:
            plans[name], memory = process.submit(measure, model, [int(height), int(width)]).result()
        plan = plans[name]
        ratio = plan.megabytes / plans["torchvision"].megabytes
        stages = ", ".join(f"{stage.stage} {stage.megabytes:,.0f}" for stage in plan.stages)
        sys.stdout.write(
            f"{name}: {plan.kernels} kernels, {plan.megabytes:,.0f} MB ({ratio:.3f} of torchvision's; {stages}), "
            f"{plan.giga_operations:.0f} GFLOP, built in at most {memory:.1f} GB\n"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

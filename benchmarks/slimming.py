"""What `slim` saves and what it costs. DATA holds config.yaml, calibration/, images/ and annotations.json.

python benchmarks/slimming.py slim DATA OUT ...   `slim`, with any options, on calibration/: its time and memory
python benchmarks/slimming.py tune DATA OUT       `tune` on that result, with images/ and their annotations
python benchmarks/slimming.py compare DATA OUT    each config in OUT beside the original: operations, mAP and time
python benchmarks/slimming.py resnet              the plan of ResNet-50 FPN at 800×1333, with 256 channels and with 64
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import onnx
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import frcnn2trt
from frcnn2trt.base.progress import QUIET, Stage
from frcnn2trt.data.images import find_images
from frcnn2trt.measure.plan import operations, plan_of
from frcnn2trt.measure.timing import time_in_turn

RESNET = Path(__file__).parent.parent / "configs" / "fasterrcnn_resnet50_fpn.yaml"


def slim(data: Path, out: Path, *options: object) -> None:
    _run("slim", data / "config.yaml", "--images", data / "calibration", "--write", out / "slim.yaml", *options)


def tune(data: Path, out: Path) -> None:
    labelled = ["--images", data / "images", "--annotations", data / "annotations.json"]
    _run("tune", out / "slim.yaml", *labelled, "--max-map-drop", 0.02, "--write", out / "tuned.yaml")


def compare(data: Path, out: Path) -> None:
    """All in FP32 on ONNX Runtime, taking turns on each image. The mAP is pycocotools' own, of those same runs."""
    configs = [data / "config.yaml", *sorted(out.glob("*.yaml"))]
    detectors, giga_operations = {}, {}
    for config in configs:
        settings = frcnn2trt.load_config(config, ["precision=fp32", "input.batch=1"])
        folder = frcnn2trt.export_config(settings, out / "graphs" / config.stem).folder
        detectors[config.stem] = frcnn2trt.load(folder, runtime="onnx")
        shapes = {name: sizes[1] for name, sizes in detectors[config.stem].contract.profile().items()}
        giga_operations[config.stem] = operations(onnx.load(folder / "model.onnx"), shapes).total() / 1e9
    found: dict[str, dict] = {name: {} for name in detectors}

    def detect(name: str, image: tuple) -> None:
        (found[name][image[0]],) = detectors[name].detect([image[1]])

    original = configs[0].stem
    images = list(find_images(data / "images").read(detectors[original].contract.pixels))
    timings = time_in_turn({name: partial(detect, name) for name in detectors}, images, 1, len(images), Stage())
    accuracy = {name: _average_precisions(each, data / "annotations.json") for name, each in found.items()}
    for timing in timings:
        name = timing.name
        print(
            f"{name}: {giga_operations[name]:.1f} GFLOP ({giga_operations[name] / giga_operations[original]:.3f}), "
            f"{timing.median_ms:.0f} ms ({timing.ratios.get(original, 1):.2f}), {json.dumps(accuracy[name])}"
        )


def resnet() -> None:
    """With random weights. A plan depends on the layers' shapes alone, and here no hidden layer is narrowed."""
    settings = ["model.weights=random", "input.size=[800,1333]", "input.batch=1", "precision=fp16"]
    plans = []
    for widths in ([], ["model.fpn_channels=64", "model.rpn_channels=64"]):
        with tempfile.TemporaryDirectory() as folder:
            frcnn2trt.export_config(frcnn2trt.load_config(RESNET, [*settings, *widths]), folder)
            plans.append(plan_of(onnx.load(Path(folder, "model.onnx")), QUIET))
    for channels, plan in zip((256, 64), plans, strict=True):
        print(
            f"{channels} channels: {plan.giga_operations:.0f} GFLOP "
            f"({plan.giga_operations / plans[0].giga_operations:.3f}), "
            f"{plan.megabytes:,.0f} MB ({plan.megabytes / plans[0].megabytes:.3f})"
        )


def _run(*words: object) -> None:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "frcnn2trt", *map(str, words)], check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{time.perf_counter() - start:.0f} s, {used.ru_utime + used.ru_stime:.0f} CPU-seconds, "
        f"{used.ru_maxrss / 1e6:.1f} GB at the peak"
    )


def _average_precisions(found: dict[str, dict], annotations: Path) -> dict[str, float]:
    """The categories' ids must be the model's labels."""
    truth = COCO(annotations)
    ids = {image["file_name"]: image["id"] for image in truth.dataset["images"]}
    rows = [
        {"image_id": ids[name], "category_id": int(label), "bbox": [x1, y1, x2 - x1, y2 - y1], "score": float(score)}
        for name, each in found.items()
        for (x1, y1, x2, y2), label, score in zip(each["boxes"].tolist(), each["labels"], each["scores"], strict=True)
    ]
    evaluation = COCOeval(truth, truth.loadRes(rows), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    by_class = evaluation.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))
    names = [truth.cats[each]["name"] for each in evaluation.params.catIds]
    figures = {"mAP": by_class.mean()} | dict(zip(names, by_class, strict=True))
    return {name: round(float(value), 4) for name, value in figures.items()}


if __name__ == "__main__":
    commands = {each.__name__: each for each in (slim, tune, compare, resnet)}
    commands[sys.argv[1]](*map(Path, sys.argv[2:4]), *sys.argv[4:])

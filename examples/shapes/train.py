"""Train the example detectors on generated shapes, and write their weights, images, annotations and predictions.

Run it from the project's root: python examples/shapes/train.py
"""

import json
from pathlib import Path

import heads
import model
import torch
from dataset import FIRST_TRAINING_SEED, SIZE, write_dataset
from PIL import Image
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_tensor

from frcnn2trt.data.samples import CLASSES, Scene, draw_shapes

HERE = Path(__file__).parent
TRAINING = {"rpn_pre_nms_top_n_train": 200, "rpn_post_nms_top_n_train": 100, "box_batch_size_per_image": 48}


def train_boxes() -> None:
    torch.manual_seed(0)
    train(model.build(**TRAINING), "weights.pth", steps=1200, batch=8, rate=3e-3)


def train_heads() -> None:
    """It starts from the box detector's weights."""
    torch.manual_seed(0)
    detector = heads.build(**TRAINING)
    detector.load_state_dict(torch.load(HERE / "weights.pth")["model"], strict=False)
    train(detector, "heads.pth", steps=700, batch=4, rate=2e-3)


def train(detector: torch.nn.Module, name: str, steps: int, batch: int, rate: float) -> None:
    optimiser = torch.optim.AdamW(detector.train().parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        scenes = [draw_shapes(FIRST_TRAINING_SEED + step * batch + i, *SIZE) for i in range(batch)]
        loss = sum(detector([to_tensor(each.image) for each in scenes], [target(each) for each in scenes]).values())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    torch.save({"model": detector.state_dict(), "classes": list(CLASSES)}, HERE / name)


@torch.no_grad()
def write_results() -> None:
    """What torchvision itself predicts on the images, for `verify --expected`."""
    detector = model.build().eval()
    detector.load_state_dict(torch.load(HERE / "weights.pth")["model"])
    rows = []
    for path in sorted((HERE / "images").iterdir()):
        (found,) = detector([to_tensor(Image.open(path))])
        boxes = box_convert(found["boxes"].double(), "xyxy", "xywh").round(decimals=2)
        for box, label, score in zip(boxes.tolist(), found["labels"].tolist(), found["scores"].tolist(), strict=True):
            rows.append({"file_name": path.name, "category_id": label, "bbox": box, "score": round(score, 4)})
    (HERE / "results.json").write_text("[\n" + ",\n".join(f"  {json.dumps(row)}" for row in rows) + "\n]\n")


def target(scene: Scene) -> dict[str, torch.Tensor]:
    return {
        "boxes": torch.tensor(scene.boxes).float(),
        "labels": torch.tensor(scene.labels),
        "masks": torch.from_numpy(scene.masks).byte(),
        "keypoints": torch.nn.functional.pad(torch.from_numpy(scene.keypoints), (0, 1), value=1),
    }


if __name__ == "__main__":
    write_dataset(HERE, range(101, 109))
    train_boxes()
    train_heads()
    write_results()

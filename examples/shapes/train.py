"""Train the example detector on generated shapes, and write its weights, images and annotations.

Run it from the project's root: python examples/shapes/train.py
"""

import json
from pathlib import Path

import torch
from model import build
from torchvision.transforms.functional import to_tensor

from frcnn2trt.samples import CLASSES, draw_shapes

HERE = Path(__file__).parent
STEPS, BATCH, SIZE = 1200, 8, (192, 256)
FIRST_TRAINING_SEED = 10_000  # lower seeds are held out, for images/ and the tests


def train() -> None:
    torch.manual_seed(0)
    model = build(rpn_pre_nms_top_n_train=200, rpn_post_nms_top_n_train=100, box_batch_size_per_image=48).train()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        samples = [draw_shapes(FIRST_TRAINING_SEED + step * BATCH + i, *SIZE) for i in range(BATCH)]
        images = [to_tensor(picture) for picture, _, _ in samples]
        targets = [{"boxes": torch.tensor(b).float(), "labels": torch.tensor(c)} for _, b, c in samples]
        loss = sum(model(images, targets).values())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    torch.save({"model": model.state_dict(), "classes": list(CLASSES)}, HERE / "weights.pth")


def write_images(count: int = 8) -> None:
    (HERE / "images").mkdir(exist_ok=True)
    images, annotations = [], []
    for number in range(1, count + 1):
        picture, boxes, labels = draw_shapes(100 + number, *SIZE)
        name = f"shapes_{number}.jpg"
        picture.save(HERE / "images" / name, quality=95)
        images.append({"id": number, "file_name": name, "height": SIZE[0], "width": SIZE[1]})
        for (x1, y1, x2, y2), label in zip(boxes, labels, strict=True):
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "image_id": number, "category_id": label, **box})
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES) if label]
    dataset = {"images": images, "annotations": annotations, "categories": categories}
    (HERE / "annotations.json").write_text(json.dumps(dataset) + "\n")


if __name__ == "__main__":
    write_images()
    train()

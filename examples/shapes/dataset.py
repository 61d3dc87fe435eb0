"""Writes generated shapes as a COCO dataset. It needs no torch, so each framework's training script can use it."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pycocotools import mask as rle

from frcnn2trt.data.samples import CLASSES, KEYPOINTS, draw_shapes

SIZE = (192, 256)
FIRST_TRAINING_SEED = 10_000  # lower seeds are held out, for images/ and the tests


def write_dataset(folder: Path, seeds: Iterable[int]) -> None:
    """Write `folder`/images and `folder`/annotations.json, with an image for each seed."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for number, seed in enumerate(seeds, 1):
        scene = draw_shapes(seed, *SIZE)
        name = f"shapes_{number}.jpg"
        scene.image.save(folder / "images" / name, quality=95)
        images.append({"id": number, "file_name": name, "height": SIZE[0], "width": SIZE[1]})
        for index, (x1, y1, x2, y2) in enumerate(scene.boxes):
            mask = rle.encode(np.asfortranarray(scene.masks[index], np.uint8))
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": scene.labels[index],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": 0,
                    "segmentation": {"size": mask["size"], "counts": mask["counts"].decode()},
                    "keypoints": [round(value, 2) for x, y in scene.keypoints[index].tolist() for value in (x, y, 2)],
                    "num_keypoints": len(KEYPOINTS),
                }
            )
    categories = [{"id": label, "name": name, "keypoints": KEYPOINTS} for label, name in enumerate(CLASSES) if label]
    dataset = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(dataset) + "\n")

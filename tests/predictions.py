"""Results files, as a user's own code writes them. Nothing of the product's is used."""

import json

import numpy as np
import torch
from pycocotools import mask as rle
from support import IMAGES, read_tensor


def rows_of(model, images=IMAGES, read=read_tensor):
    """What a torchvision model predicts on a folder's images, one at a time."""
    rows = []
    for path in sorted(images.iterdir()):
        with torch.no_grad():
            (found,) = model([read(path)])
        for index, (x1, y1, x2, y2) in enumerate(found["boxes"].tolist()):
            row = {
                "file_name": path.name,
                "category_id": int(found["labels"][index]),
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "score": float(found["scores"][index]),
            }
            if "masks" in found:
                encoded = rle.encode(np.asfortranarray(found["masks"][index, 0].numpy() > 0.5))
                row["segmentation"] = encoded | {"counts": encoded["counts"].decode()}
            if "keypoints" in found:
                row["keypoints"] = found["keypoints"][index].flatten().tolist()
            rows.append(row)
    return rows


def rounded(rows, box_digits=1, score_digits=3):
    return [
        row | {"bbox": [round(each, box_digits) for each in row["bbox"]], "score": round(row["score"], score_digits)}
        for row in rows
    ]


def saved(rows, folder, name="results.json"):
    (folder / name).write_text(json.dumps(rows))
    return folder / name

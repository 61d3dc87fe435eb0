"""Seeded pictures of shapes: the built-in images, and the example detector's training data."""

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("__background__", "circle", "square", "triangle")

Box = tuple[int, int, int, int]


def draw_shapes(seed: int, height: int, width: int) -> tuple[Image.Image, list[Box], list[int]]:
    """A picture, its boxes as x1, y1, x2, y2, and their labels."""
    rng = np.random.default_rng(seed)
    blotches = Image.fromarray(rng.integers(20, 110, (4, 5, 3), dtype=np.uint8))
    picture = blotches.resize((width, height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    boxes: list[Box] = []
    labels: list[int] = []
    for _ in range(rng.integers(3, 9)):
        side = max(2, int(min(height, width) * rng.uniform(0.12, 0.4)))
        x, y = int(rng.integers(width - side + 1)), int(rng.integers(height - side + 1))
        box = (x, y, x + side, y + side)
        if any(_hides(box, earlier) for earlier in boxes):
            continue
        label = int(rng.integers(1, len(CLASSES)))
        colour = tuple(rng.permutation([rng.integers(190, 256), *rng.integers(40, 256, 2)]).tolist())
        right, bottom = x + side - 1, y + side - 1
        if CLASSES[label] == "circle":
            pen.ellipse((x, y, right, bottom), fill=colour)
        elif CLASSES[label] == "square":
            pen.rectangle((x, y, right, bottom), fill=colour)
        else:
            pen.polygon([(x, bottom), (right, bottom), (x + side // 2, y)], fill=colour)
        boxes.append(box)
        labels.append(label)
    # Flat colour gives exactly tied scores, whose order no runtime defines.
    noisy = np.asarray(picture, dtype=np.int16) + rng.integers(-6, 7, (height, width, 3), dtype=np.int16)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), boxes, labels


def _hides(top: Box, below: Box) -> bool:
    width = min(top[2], below[2]) - max(top[0], below[0])
    height = min(top[3], below[3]) - max(top[1], below[1])
    return max(width, 0) * max(height, 0) > 0.15 * (below[2] - below[0]) * (below[3] - below[1])

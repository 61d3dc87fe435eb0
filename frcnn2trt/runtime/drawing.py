"""Detections drawn on their picture."""

from PIL import Image, ImageColor, ImageDraw, ImageFont
from torch import Tensor

from frcnn2trt.runtime.feed import Detections
from frcnn2trt.runtime.images import to_pil

_GOLDEN_ANGLE = 137.5  # keeps neighbouring labels' hues apart


def draw(pixels: Tensor, found: Detections, classes: list[str], min_score: float) -> Image.Image:
    picture = to_pil(pixels)
    pen = ImageDraw.Draw(picture)
    font = ImageFont.load_default(max(10, min(picture.size) // 36))
    rows = zip(found["boxes"].tolist(), found["labels"].tolist(), found["scores"].tolist(), strict=True)
    for box, label, score in reversed(list(rows)):  # the best on top
        if score < min_score:
            continue
        colour = ImageColor.getrgb(f"hsl({label * _GOLDEN_ANGLE % 360:.0f}, 90%, 62%)")
        caption = f"{' '.join(classes[label].split())} {score:.2f}"
        _, _, width, height = font.getbbox(caption)
        x, y = max(0, min(box[0], picture.width - width - 4)), max(0, box[1] - height - 2)
        pen.rectangle(box, outline=colour, width=max(2, min(picture.size) // 300))
        pen.rectangle((x, y, x + width + 4, y + height + 2), fill=colour)
        pen.text((x + 2, y), caption, fill="black", font=font)
    return picture

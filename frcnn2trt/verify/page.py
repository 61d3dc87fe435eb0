"""A report as one HTML page that needs no other file."""

import base64
import io
import math
from typing import Any

from PIL import Image

from frcnn2trt.base.templates import render
from frcnn2trt.verify.tally import DECADES


def render_page(report: Any) -> str:
    return render("verify/page.html", report=report, decades=DECADES, data_url=_data_url, log10=math.log10, zip=zip)


def _data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"

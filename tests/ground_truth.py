"""The example's annotations in other forms. Nothing of the product's is used."""

import json

from support import ANNOTATIONS


def voc_object(name, x, y, width, height, tags=""):
    corners = f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + width}</xmax><ymax>{y + height}</ymax>"
    return f"<object><name>{name}</name>{tags}<bndbox>{corners}</bndbox></object>"


def as_pascal_voc(folder, names=("circle", "square", "triangle"), moved_away=(), more=""):
    """The boxes of the categories in `moved_away` are on no object. Each file also has the XML in `more`."""
    data = json.loads(ANNOTATIONS.read_text())
    for image in data["images"]:
        objects = [
            voc_object(
                names[box["category_id"] - 1], *((0, 0, 3, 3) if box["category_id"] in moved_away else box["bbox"])
            )
            for box in data["annotations"]
            if box["image_id"] == image["id"]
        ]
        text = f"<annotation><filename>before renaming.png</filename>{''.join(objects)}{more}</annotation>"
        (folder / image["file_name"]).with_suffix(".xml").write_text(text)
    return folder

"""Images with their labels."""

from dataclasses import dataclass

from frcnn2trt.base.errors import InputError, first_few
from frcnn2trt.data.annotations import Annotations
from frcnn2trt.data.images import ImageFiles


@dataclass(frozen=True)
class Dataset:
    images: ImageFiles  # each of which the annotations list
    annotations: Annotations
    notes: list[str]


def labelled(images: ImageFiles, annotations: Annotations) -> Dataset:
    listed = [path for path in images.paths if annotations.find(path.name)]
    unlisted = [path.name for path in images.paths if not annotations.find(path.name)]
    if not listed:
        theirs = first_few([image.file_name for image in annotations.file.images], 3)
        raise InputError(
            f"{annotations.path} lists none of these images ({first_few(unlisted, 3)}). It lists {theirs}."
        )
    notes = []
    if unlisted:
        notes.append(f"Left out of the mAP, because the annotations do not list them: {first_few(unlisted, 3)}.")
    if len(listed) < len(annotations.file.images):
        notes.append(f"The mAP covers the {len(listed)} images found, of the {len(annotations.file.images)} annotated.")
    return Dataset(ImageFiles(images.root, listed, []), annotations, notes)

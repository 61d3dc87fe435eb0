"""Opening a checkpoint, finding the detector in it, and loading its weights."""

from frcnn2trt.model.checkpoint.contents import Checkpoint, modern_name, read_checkpoint

__all__ = ["Checkpoint", "modern_name", "read_checkpoint"]

"""Reading a detectron2 model, without detectron2."""

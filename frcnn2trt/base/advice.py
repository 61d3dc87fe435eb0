"""Advice that several messages end with."""

CAPTURE = (
    "Capturing the running model needs none of this: run `frcnn2trt capture-script`, and copy that file to where the "
    'model runs. Call its capture(model, "my_images", "captured") there, and then run `frcnn2trt init captured`.'
)

"""`frcnn2trt predict`: running a converted model over images or a video, and writing what it finds."""

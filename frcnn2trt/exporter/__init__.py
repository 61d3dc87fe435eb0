"""From a model to a checked ONNX graph. It is not called `export`, because `frcnn2trt.export` is a function."""

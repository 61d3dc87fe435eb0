"""Images in, detections out, on ONNX Runtime or an engine."""

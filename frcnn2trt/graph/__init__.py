"""The ONNX file: export, simplification, INT8, and the rules it must obey."""

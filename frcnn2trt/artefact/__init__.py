"""What is stored: the output folder, model.json and ONNX files."""

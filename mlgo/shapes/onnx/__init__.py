"""ONNX networks. Needs the `onnx` extra."""

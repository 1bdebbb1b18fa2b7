"""ONNX models. Needs the `onnx` extra."""

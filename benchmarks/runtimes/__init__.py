"""The models that are raced in ONNX Runtime and TVM."""

"""From a standard ONNX file to one on our nodes, without torch."""

"""What identifies our nodes in an ONNX file."""

DOMAIN = "torch_kernels"
VERSION = 1

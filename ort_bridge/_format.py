"""What identifies our nodes in an ONNX file."""

DOMAIN = "torch_kernels"
VERSION = 1

# How the name starts of a Slice that drops the tokens which need not be computed.
COUNTING_NODE = "torch_kernels/skip_padding"

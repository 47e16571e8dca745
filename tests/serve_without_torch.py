"""What a server does, with only NumPy, ONNX and ONNX Runtime: `serve_without_torch.py DEVICE`."""

import ctypes
import sys
from pathlib import Path

import numpy as np
import onnxruntime

import ort_bridge

device = sys.argv[1]
library = ctypes.CDLL(ort_bridge.library_path())
library.tk_last_kernel.restype = ctypes.c_char_p

gelu = ort_bridge.create_gelu_test_model((3,)).SerializeToString()
out = ort_bridge.run_inference(gelu, np.float32([-1, 0, 1]), use_cuda=device == "cuda")
np.testing.assert_allclose(out, [-0.15865525, 0, 0.84134475], atol=1e-6)
assert library.tk_last_kernel().startswith(b"activation" if device == "cuda" else b"gelu_cpu")

random = np.random.default_rng(0)


def random_input(declared, bound):
    shape = [7 if isinstance(size, str) else size for size in declared.shape]
    if declared.type == "tensor(int64)":
        return random.integers(8, size=shape)
    return random.uniform(-bound, bound, shape).astype(np.float16)


# The bounds keep results below 4, where the tolerance is two steps of float16.
for name, bound in ("version_1.onnx", 1), ("version_1_layers.onnx", 0.5):
    path = str(Path(__file__).parent / "fixtures" / "onnx" / name)
    stock = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = {each.name: random_input(each, bound) for each in stock.get_inputs()}
    outputs = ort_bridge.create_session(path, device).run(None, feeds)
    for ours, expected in zip(outputs, stock.run(None, feeds), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=2**-8)

assert not {"torch", "triton", "torch_kernels"} & set(sys.modules)
print(f"ONNX Runtime {onnxruntime.__version__} served every node on {device}, without torch")

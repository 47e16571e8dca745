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

every_node = str(Path(__file__).parent / "fixtures" / "onnx" / "version_1.onnx")
stock = onnxruntime.InferenceSession(every_node, providers=["CPUExecutionProvider"])
random = np.random.default_rng(0)
feeds = {
    each.name: random.uniform(-1, 1, [7 if isinstance(n, str) else n for n in each.shape])
    for each in stock.get_inputs()
}
feeds = {name: array.astype(np.float16) for name, array in feeds.items()}
outputs = ort_bridge.create_session(every_node, device).run(None, feeds)
for ours, expected in zip(outputs, stock.run(None, feeds), strict=True):
    np.testing.assert_allclose(ours, expected, rtol=0, atol=2**-8)

assert not {"torch", "triton", "torch_kernels"} & set(sys.modules)
print(f"ONNX Runtime {onnxruntime.__version__} served every node on {device}, without torch")

"""For each Python block of the manual, in order: what it takes as given, and what it must leave."""

from importlib.metadata import entry_points
from typing import NamedTuple

import pytest

from tests.support.loop_kernels import NEEDS_OPENCL


class Scene(NamedTuple):
    """
    Attributes:
        given: Code to run before the block.
        then: An expression that must be true after it. `last` is the value of the block's last
            line, and `printed()` its output.
        continues: Whether the block before it runs first, with that one's scene.
        on_ranks: Whether it runs on two processes, which have a `mesh`.
        download: A repository on the Hugging Face hub that it loads.
    """

    given: str
    then: str
    marks: tuple[pytest.MarkDecorator, ...] = ()
    continues: bool = False
    on_ranks: bool = False
    download: str | None = None


PRELUDE = """
import torch
import torch.nn.functional as F
import torch_kernels
from torch import allclose, nn, randn
"""

_SLOW, _GPU = (pytest.mark.slow,), (pytest.mark.gpu,)
_INSTALLED = pytest.mark.skipif(
    not entry_points(group="torch_dynamo_backends", name="torch_kernels"),
    reason="the package is not installed, so it has no entry point",
)
_RESNET = "timm/resnet18.a1_in1k"

_MODEL = "model = stock = nn.Sequential(nn.Linear(8, 16), nn.GELU()).eval(); x = randn(2, 8)\n"
_HEADS = "q, k, v = randn(3, 2, 4, 16, 8)\n"
_TOKENS = "q, k, v = randn(3, 2, 16, 32); heads = key_heads = 4\n"
_MATRICES = "a, b, c = randn(3, 8, 8)\n"
_MLP = (
    "x = normed = randn(4, 8); w1, b1, w2, b2 = randn(16, 8), randn(16), randn(8, 16), randn(8)\n"
)
_HALVES = "a, b, q, k, v = randn(5, 2, 2, 64, 64, device='cuda', dtype=torch.float16)\n"
_LLAMA = """
from tests.support.optimize_models import batch, tiny
model, inputs = tiny("llama").bfloat16().eval(), batch()
"""
_WRAPPERS = """
from tests.support.parallel_models import GatedMLP
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
"""
_PRODUCT_IN_TVM = """
import tvm, tvm_bridge
from tvm import te
left, right, k = te.placeholder((8, 8)), te.placeholder((8, 8)), te.reduce_axis((0, 8))
product = te.compute((8, 8), lambda i, j: te.sum(left[i, k] * right[k, j], k), "product")
schedule = tvm.s_tir.Schedule(te.create_prim_func([left, right, product]))
schedule.bind(schedule.get_loops(schedule.get_sblock("product"))[0], "threadIdx.x")
prim_func, (a, b) = schedule.mod, randn(2, 8, 8, device="cuda")
"""

SCENES = {
    "README.md": [
        Scene(_MODEL, "model is stock"),
        Scene("", "scores.shape == (512, 512) and up.weight.grad.any()"),
        Scene("", "session.get_outputs()[0].shape == [512, 768]", _SLOW, continues=True),
    ],
    "docs/vision.md": [
        Scene("images = randn(2, 3, 8, 8)", "allclose(turned, larger.rot90(1, (2, 3)), atol=1e-5)"),
        Scene(
            "logits, targets = randn(9, 2, 5), torch.randint(1, 5, (2, 3))\n"
            "input_lengths, target_lengths = [9, 8], [3, 2]",
            "allclose(loss, F.ctc_loss(logits.log_softmax(2), targets, [9, 8], [3, 2]))",
        ),
    ],
    "docs/attention.md": [
        Scene(
            _HEADS + "k_cache, v_cache, filled = k, v, torch.tensor([16, 9])\n"
            "is_token = torch.arange(16) < filled[:, None]",
            "allclose(last[0], attention(q, k, v, is_causal=True)[0], atol=1e-5)",
        ),
        Scene(_HEADS, "allclose(last, F.scaled_dot_product_attention(q, k, v), atol=1e-5)"),
        Scene(_TOKENS, "last.shape == q.shape"),
        Scene("from torch_kernels import attention", "allclose(last[100], v[100], atol=1e-5)"),
        Scene(
            "k_cache, k, filled = randn(2, 4, 16, 8), randn(2, 4, 1, 8), torch.tensor([3, 9])",
            "torch.equal(k_cache[1, :, 9], k[1, :, 0])",
        ),
    ],
    "docs/backends.md": [
        Scene(_HALVES, "allclose(last, a @ b, atol=0.05)", _GPU),
        Scene(
            _HALVES,
            "allclose(last, F.scaled_dot_product_attention(q, k, v, is_causal=True), atol=0.01)",
            _GPU,
        ),
        Scene(_MATRICES, "allclose(product.data, a @ b, atol=1e-2)"),
    ],
    "docs/benchmarking.md": [
        Scene("", "benchmark.BenchmarkReport.from_json('run.json').entries", _SLOW),
    ],
    "docs/c_api.md": [
        Scene("import pytest; pytest.importorskip('cupy')", "float(y.min()) == 768", _GPU),
    ],
    "docs/convolution.md": [
        Scene(
            "x, weight = randn(2, 8, 6, 6), randn(4, 8, 3, 3)\n"
            "bias, mean, var, scale, shift = torch.rand(5, 4)",
            "out.is_contiguous(memory_format=torch.channels_last) and out.min() == 0",
        ),
        Scene(
            "x, skip = randn(2, 1, 64, 6, 6); existing = nn.BatchNorm2d(64)",
            "out.min() == 0 and norm.weight is existing.weight",
        ),
    ],
    "docs/distributed.md": [
        Scene(_WRAPPERS + _MODEL, "model.module is stock", on_ranks=True),
        Scene(
            _WRAPPERS + "model = nn.Sequential(); model.layers = nn.Sequential(GatedMLP())",
            "isinstance(model, FSDPModule)",
            on_ranks=True,
        ),
        Scene(
            _WRAPPERS + "model = GatedMLP()\n"
            "plan = dict(gate=ColwiseParallel(), up=ColwiseParallel(), down=RowwiseParallel())",
            "model.down.weight.placements == (Shard(1),)",
            on_ranks=True,
        ),
        Scene(_WRAPPERS + _MLP, "out.placements == (Partial(),)", on_ranks=True),
    ],
    "docs/generation.md": [
        Scene("", "text.shape[1] > 3", _SLOW),
        Scene("", "torch.equal(keys[:, :, :1], k) and tokens.shape == finished.shape == (2,)"),
    ],
    "docs/quantization.md": [
        Scene(
            "from tests.support.optimize_models import tiny\n"
            "model = tiny('llama', hidden_size=32, intermediate_size=64).float()",
            "model.model.layers[0].mlp.up_proj.weight.values.dtype == torch.uint8",
            _SLOW,
        ),
        Scene("", "allclose(out, F.gelu(F.linear(x, plain, layer.bias)), atol=1e-5)"),
    ],
    "docs/explain.md": [Scene(_LLAMA, "'gated_mlp' in printed()", _SLOW)],
    "docs/fp8.md": [
        Scene(
            "x, weight, bias = randn(4, 32), randn(16, 32), randn(16).bfloat16()",
            "allclose(out.float(), x @ weight.T + bias, atol=1)",
        ),
        Scene("existing = nn.Linear(16, 16)", "layer.weight is existing.weight"),
    ],
    "docs/layers.md": [
        Scene(_MLP + "w_gate, w_up, w_down = w1, randn(16, 8), w2", "y.shape == (4, 8)"),
        Scene(
            "x = randn(4, 8); w_q, w_k, w_v = randn(3, 8, 8); b_q, b_v = randn(2, 8)",
            "allclose(k, x @ w_k.T)",
        ),
        Scene(
            "hidden, lm_head, token_count = randn(2, 6, 8), nn.Linear(8, 20, bias=False), 12\n"
            "tokens = labels = torch.randint(20, (2, 6))",
            "allclose(loss, F.cross_entropy(lm_head(hidden).mT, labels))",
        ),
        Scene(
            _LLAMA + "old, attn = model.model.layers[0].mlp, model.model.layers[0].self_attn",
            "loss_of.weight is model.lm_head.weight",
        ),
    ],
    "docs/moe.md": [
        Scene(
            "x, router_logits = randn(6, 8), randn(6, 3)\n"
            "w_in, w_out = randn(3, 32, 8), randn(3, 8, 16)",
            "out.shape == x.shape and out.all()",
        ),
        Scene(
            "a, b, bias, offsets = randn(6, 8), randn(2, 8, 4), randn(2, 4), torch.tensor([2, 6])",
            "allclose(out[2:], F.gelu(a[2:] @ b[1] + bias[1]), atol=1e-5)",
        ),
        Scene(
            "a0, b0, a1, b1, bias1 = randn(2, 8), randn(8, 4), randn(3, 5), randn(5, 7), randn(7)",
            "allclose(out1, a1 @ b1 + bias1, atol=1e-5)",
        ),
        Scene(
            "linear_layers = [nn.Linear(8, 4), nn.Linear(8, 4)]\n"
            "rows, offsets = randn(6, 8), torch.tensor([2, 6])",
            "allclose(out[2:], linear_layers[1](rows[2:]), atol=1e-5)",
        ),
    ],
    "docs/norms.md": [
        Scene(
            "x, residual = randn(2, 3, 4096); weight, bias = randn(2, 4096); total = x + residual",
            "torch.equal(residual, total)",
        ),
        Scene(
            "existing, (x, residual) = nn.RMSNorm(8), randn(2, 3, 8)",
            "allclose(out, existing(residual), atol=1e-5)",
        ),
    ],
    "docs/onnx_export.md": [
        Scene(
            "import onnx",
            "onnx.load('bert.onnx', load_external_data=False).functions",
            _SLOW,
            download="google-bert/bert-base-uncased",
        ),
        Scene(
            "import onnx, ort_bridge\n"
            "model, x = torch_kernels.nn.Linear(8, 8, activation='gelu').eval(), randn(2, 8)",
            "onnx.load('mlp.onnx').functions",
            _SLOW,
        ),
        Scene(
            "import onnxruntime, ort_bridge\n"
            "from tests.support.exported_kernels import wave\n"
            "class Model(nn.Module): forward = lambda self, x: wave(x)\n"
            "model, x = Model().eval(), randn(2, 8)",
            "allclose(torch.tensor(session.run(None, {'x': x.numpy()})[0]), model(x), atol=1e-6)",
            _SLOW,
        ),
    ],
    "docs/onnx_optimize.md": [
        Scene(
            _MODEL + "torch.onnx.export(model, (x,), 'model.onnx')",
            "'Our nodes: 1 Linear' in printed()",
            _SLOW,
        ),
    ],
    "docs/serving_decoders.md": [
        Scene(
            "import os, ort_bridge; from tests.support.decoders import make_decoder\n"
            "os.mkdir('smol'); model = make_decoder('llama', dtype=torch.half)\n"
            "ort_bridge.export(model, path='smol/model.onnx')",
            "text.shape == (2, 11)",
            _SLOW,
        ),
    ],
    "docs/onnx_runtime.md": [
        Scene(
            _MODEL + "import ort_bridge\n"
            "ort_bridge.export(model, (x,), 'model.onnx', dtype=torch.float16, input_names=['x'])\n"
            "expected, x = model(x), x.half().numpy()",
            "allclose(torch.tensor(outputs[0]).float(), expected, atol=1e-2)",
            (pytest.mark.ort_cuda,),
        ),
    ],
    "docs/ops.md": [
        Scene(
            _MATRICES + "a, b, c = a.half(), b.half(), c.half()",
            "allclose(last, a.float() @ b.float(), atol=1e-4)",
        ),
        Scene(_MLP, "allclose(out, x + F.gelu(x @ w1.T + b1) @ w2.T + b2, atol=1e-4)"),
        Scene(
            _HEADS,
            "allclose(out, F.scaled_dot_product_attention(q, k, v, is_causal=True), atol=1e-5)",
        ),
        Scene(
            "existing, (x, skip) = nn.Linear(8, 8), randn(2, 4, 8)",
            "allclose(out, F.gelu(existing(x)) + skip, atol=1e-5)",
        ),
    ],
    "docs/optimize.md": [
        Scene(_MODEL, "model is stock"),
        Scene(_MODEL, "allclose(compiled(x), stock(x), atol=1e-5)", (*_SLOW, _INSTALLED)),
        Scene(
            _LLAMA + "from transformers import AutoModelForCausalLM\n"
            "name, input_ids = 'llama', inputs['input_ids']; model.save_pretrained(name)",
            "out.logits is None and out.loss > 0",
            _SLOW,
        ),
        Scene(_LLAMA, "out.logits.isfinite().all()", _SLOW),
    ],
    "docs/padding.md": [
        Scene(_MODEL, "model is stock"),
        Scene("", "padded.equal(x * mask[..., None])"),
    ],
    "docs/python_kernels.md": [
        Scene("", "allclose(out, F.conv2d(image[None], weight[None, None])[0], atol=1e-5)", _SLOW),
        Scene("once = out.clone()", "allclose(out, 2 * once, atol=1e-5)", _SLOW, continues=True),
        Scene("", "x.grad is not None", _SLOW, continues=True),
        Scene("", "'of the roofline' in printed()", _SLOW, continues=True),
        Scene("", "out.tolist() == [0, 2, 4]", (*_SLOW, NEEDS_OPENCL)),
    ],
    "docs/rope.md": [
        Scene(_HEADS + "cos, sin = randn(2, 16, 8)", "q.shape == k.shape == v.shape"),
        Scene(
            "q, k = randn(2, 2, 4, 16, 128); positions = torch.arange(16)",
            "cos.shape[-2:] == (16, 128) and cos.dtype == torch.float32",
        ),
    ],
    "docs/tvm.md": [
        Scene(
            "import tvm_bridge; tensor = first = randn(16)", "tensor.data_ptr() == first.data_ptr()"
        ),
        Scene(_PRODUCT_IN_TVM, "allclose(last, a @ b, atol=1e-4)", _GPU),
        Scene(
            "import tvm, tvm_bridge\n"
            "x, weight, out = randn(3, 64, 64, device='cuda').half(); bias = weight[0].clone()",
            "allclose(out, F.gelu(F.linear(x, weight, bias)), atol=0.05)",
            _GPU,
        ),
    ],
    "docs/tvm_models.md": [
        Scene("", "allclose(torch.tensor(served(x.numpy())), model(x), atol=1e-4)", _SLOW),
        Scene(
            "import tvm_bridge",
            "compiled(randn(shape)).shape == (1, 1000)",
            _SLOW,
            download=_RESNET,
        ),
    ],
    "docs/tvm_tuning.md": [
        Scene(
            "",
            "classify(randn(input_shape, device='cuda')).shape == (1, 1000)",
            _GPU + _SLOW,
            download=_RESNET,
        ),
        Scene("", "'split' in printed()", _SLOW),
    ],
}

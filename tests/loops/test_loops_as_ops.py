"""Kernels as PyTorch ops, and in other runtimes."""

import pytest
import torch

import ort_bridge
import tvm_bridge
from examples import python_kernels as examples
from tests.support.loop_kernels import (
    HOPPER,
)
from tvm_bridge import kernel


@kernel
def sum_and_positives(x, sums, limit: float, positives):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            sums[i] += x[i, j]
            if x[i, j] > limit:
                positives[i, j] = x[i, j]


split = sum_and_positives.as_op("test_loops::split", [lambda x, limit: x[:, 0], lambda x, limit: x])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 3, 3))

    def forward(self, image):
        image = examples.depthwise_conv(image.sin(), self.weight)
        sums, positives = split(image.flatten(1), 0.5)
        return sums[:, None] + positives

    def reference(self, image):
        rows = examples.depthwise_by_conv2d(image.sin(), self.weight).flatten(1)
        return rows.sum(1, keepdim=True) + rows * (rows > 0.5)


def test_an_ops_outputs_start_as_zeros(monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda shape, **options: torch.full(shape, 9, **options))
    sums, positives = torch.ops.test_loops.split(torch.tensor([[1.0, -2], [3, 4]]).T, 0)
    assert (sums.tolist(), positives.tolist()) == ([4, 2], [[1, 3], [0, 4]])

    @kernel
    def assign(x, out):
        for i in range(len(x)):
            out[i] = x[i]

    padded = assign.as_op("test_loops::padded", lambda x: x.new_empty(3))
    assert padded(torch.ones(2)).tolist() == [1, 1, 0]
    assert padded(torch.ones(3)).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="stores to sums, positives, so outputs needs 2"):
        sum_and_positives.as_op("test_loops::wrong", lambda x, limit: x)


@kernel
def affine(x, out, shift=1, scale=1):
    for i in range(len(x)):
        out[i] = scale * x[i] + shift


affine_op = affine.as_op(
    "test_loops::affine", lambda x, shift, scale: x, lambda grad, x, shift, scale: scale * grad
)


class Affine(torch.nn.Module):
    def forward(self, x):
        return affine_op(x) + affine_op(x, scale=0.5) + affine_op(x, 3)


def test_an_ops_scalars_keep_their_types_and_defaults():
    assert affine_op(torch.tensor([2**60 + 1])).item() == 2**60 + 2
    assert affine_op(torch.ones(1), 0.25).item() == 1.25
    x = torch.tensor([2.0], requires_grad=True)
    out = Affine()(x)
    out.backward()
    assert (out.item(), x.grad.item()) == (10, 2.5)
    torch.library.opcheck(affine_op, (x, 2))


@pytest.mark.slow
def test_the_compilers_keep_those_too():
    x = torch.tensor([2.0, 4.0])
    by_length = torch.compile(
        lambda x: Affine()(x) + affine_op(x, len(x), 0), dynamic=True, fullgraph=True
    )
    assert by_length(x).tolist() == [12, 17]
    assert by_length(torch.zeros(3)).tolist() == [8] * 3
    assert tvm_bridge.compile(Affine(), x, "llvm")(x).tolist() == [10, 15]


@pytest.mark.slow
def test_an_op_under_torch_compile():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(examples.depthwise_conv, backend=backend, dynamic=True, fullgraph=True)
    weight = torch.randn(4, 3, 3, requires_grad=True)
    for batch in 2, 5:
        inputs = torch.randn(batch, 4, 6, 7, requires_grad=True), weight
        results = compiled(*inputs), examples.depthwise_by_conv2d(*inputs)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), inputs) for x in results))
    assert len(graphs) == 1

    @kernel
    def plain(x, out):
        for i in range(len(out)):
            out[i] += 2 * x[i]

    @torch.compile(backend="eager")
    def with_a_plain_call(x):
        out = x + 1
        plain(x, out)
        return out * 2

    assert with_a_plain_call(torch.ones(2)).tolist() == [8, 8]


@pytest.mark.slow
def test_compile_inlines_it(device, tmp_path):
    model, image = Model().to(device), torch.randn(2, 3, 9, 5, device=device)
    compiled = tvm_bridge.compile(model, image, "llvm" if device == "cpu" else "cuda")
    compiled.save(tmp_path / "model.so")
    for run in compiled, tvm_bridge.load(tmp_path / "model.so"):
        torch.testing.assert_close(run(image), model.reference(image), rtol=1e-4, atol=1e-4)


@kernel
def zero_or_nan(x, out):
    for i in range(len(x)):
        out[i] = x[i] * 0.0


class OfAWeight(torch.nn.Module):
    op = zero_or_nan.as_op("test_loops::zero_or_nan", lambda x: x)

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([1, torch.inf, 2]))

    def forward(self, x):
        return self.op(self.weight) + self.op(x) + x


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_an_inlined_kernel_keeps_its_meaning_on_weights_and_in_half_precision(dtype, device):
    x = torch.tensor([3, 4, torch.inf]).to(device, dtype)
    compiled = tvm_bridge.compile(OfAWeight().to(x), x, "llvm" if device == "cpu" else "cuda")
    expected = x.new_tensor([3, torch.nan, torch.nan])
    torch.testing.assert_close(compiled(x), expected, equal_nan=True)


@pytest.mark.slow
def test_an_inlined_kernel_with_a_dynamic_batch_and_for_either_target():
    model, shapes = Model(), ({0: torch.export.Dim("batch")},)
    mod, params = tvm_bridge.convert_to_relax(model, (2, 3, 9, 5), dynamic_shapes=shapes)
    assert sum("depthwise_forward" in name.name_hint for name in mod.functions) == 1
    compiled = tvm_bridge.compile(mod, target="llvm", params=params)
    for image in torch.randn(1, 3, 9, 5), torch.randn(7, 3, 9, 5):
        torch.testing.assert_close(compiled(image), model.reference(image), rtol=1e-4, atol=1e-4)
    assert "threadIdx.x" in tvm_bridge.importing.lower(mod, params, HOPPER).script()
    with pytest.raises(
        NotImplementedError, match=r"python_kernels.py:\d+: index 3 is out of bounds"
    ):
        tvm_bridge.compile(model, torch.randn(2, 4, 9, 5), "llvm")


@pytest.mark.slow
def test_an_onnx_export_with_dynamic_images(tmp_path):
    model, path = Model().eval(), tmp_path / "a.onnx"
    shapes = ({0: "batch", 2: "height", 3: "width"},)
    ort_bridge.export(model, torch.ones(2, 3, 8, 6), path, dynamic_shapes=shapes)
    session = ort_bridge.create_session(path, "cpu", kernels=tmp_path / "a.kernels.so")
    x = torch.randn(1, 3, 9, 5)
    (out,) = session.run(None, {"image": x.numpy()})
    torch.testing.assert_close(torch.tensor(out), model.reference(x))

"""`gemm(backend=...)`, and the faults that every backend must be free of."""

import subprocess
import sys

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch._library.triton import get_triton_kernels_for_op

import torch_kernels
from tests.op_table import Maker, pytorch_attention, pytorch_gemm
from tests.support import c_api
from tests.support.accuracy import assert_matches
from tests.support.differentiation import RecordOps, assert_trains_alike
from torch_kernels import _gpu, gemm
from torch_kernels.ops import backends

INF, NAN = float("inf"), float("nan")
OP_OF = {"auto": "gemm", "cutlass": "gemm", "triton": "gemm_triton", "cutile": "gemm_cutile"}


@pytest.fixture(
    params=[
        "interpreter",
        pytest.param("triton", marks=pytest.mark.gpu),
        pytest.param("cutile", marks=pytest.mark.cutile),
    ]
)
def kernel(request):
    """An op whose kernel is written in Python, and the device on which that kernel runs."""
    if request.param != "interpreter":
        return getattr(torch.ops.Kernels, OP_OF[request.param]), "cuda"
    if not backends.TRITON_IS_INTERPRETED:
        pytest.skip("runs under TRITON_INTERPRET=1, which test_triton_offline.py starts")
    return torch.ops.Kernels.gemm_triton, "cpu"


@pytest.mark.parametrize("backend", OP_OF)
def test_a_backend_is_one_op_in_forward_and_backward(backend):
    x = torch.randn(8, 8, requires_grad=True)
    with RecordOps() as record:
        gemm(x, x, backend=backend).sum().backward()
    ours = [op.name() for op in record.ops if op.namespace == "Kernels"]
    assert ours == [f"Kernels::{OP_OF[backend]}"] * 3


@pytest.mark.parametrize("backend", OP_OF)
def test_naming_a_backend_does_not_break_the_graph(backend):
    x = torch.randn(8, 8)
    torch.compiler.reset()
    compiled = torch.compile(gemm, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x, x, backend=backend), x @ x)


def test_a_number_of_rows_that_depends_on_data_compiles(device):
    torch.compiler.reset()
    x = Maker(device, torch.float16)(16, 16)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(
            lambda x: gemm(x[x[0] > 0], x, backend="triton"), backend="aot_eager", fullgraph=True
        )
        assert_matches(compiled, lambda x: x[x[0] > 0] @ x, x)


def test_an_unknown_backend_lists_the_choices():
    with pytest.raises(ValueError, match=r"backend is 'cublas'.*'auto', 'cutlass', 'triton'"):
        gemm(torch.ones(2, 2), torch.ones(2, 2), backend="cublas")


@pytest.mark.parametrize(
    ("backend", "arch", "advice"),
    [
        ("cutlass", 89, r'need a Hopper GPU.*is sm_89.*backend="triton"'),
        ("triton", 75, "needs sm_80 or newer"),
        ("triton", 90, "pip install triton"),
        ("cutile", 90, r'cuda\.tile cannot be imported.*pip install "cuda-tile>=1\.9"'),
    ],
)
def test_a_named_backend_that_cannot_run_says_what_to_do(backend, arch, advice, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(_gpu, "describe", lambda device: _gpu.Gpu("a bare GPU", arch, 1))
    monkeypatch.setattr(backends, "HAS_TRITON", False)
    monkeypatch.setitem(sys.modules, "torch_kernels.cutile._probe", None)
    with pytest.raises(RuntimeError, match=f"gemm: the {backend} backend cannot run.*{advice}"):
        backends.require("gemm", backend, torch.device("cuda"))


@pytest.mark.slow
def test_the_ops_work_and_log_without_triton_and_cutile():
    program = """
import os, sys
os.environ["TORCH_KERNELS_LOG"] = "1"
sys.modules.update({"triton": None, "cuda.tile": None})
import torch, torch_kernels
x = torch.ones(1, 1, 4, 4)
for backend in ("triton", "cutile", "cutile"):
    print(int(torch_kernels.gemm(x, x, backend=backend).sum()))
print(int(torch_kernels.flash_attention(x, x, x).sum()))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert result.stdout.split() == ["64", "64", "64", "16"], result.stderr
    line = "gemm_cutile(a=float32[1, 1, 4, 4], b=float32[1, 1, 4, 4]) -> PyTorch (the kernels need"
    assert result.stderr.count(line) == 1


def test_the_compilers_caches_depend_on_the_kernels_source():
    pytest.importorskip("triton")
    counts = {"gemm_triton": 2, "flash_attention": 1, "flash_attention_triton": 1}
    for op, count in (counts | {"_flash_attention_backward": 2}).items():
        assert len(get_triton_kernels_for_op(f"Kernels::{op}")) == count


@pytest.mark.usefixtures("_allow_tf32")
def test_float32_is_never_tf32(kernel):
    op, device = kernel
    x = Maker(device, torch.float32)(128, 256)
    identity = torch.eye(256, device=device)
    assert c_api.kernel_launched_by(lambda: op(x, identity)).startswith(op.__name__)
    assert torch.equal(op(x, identity), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["half", "float32"])
def test_nans_and_infinities_stay_in_their_rows_and_columns(dtype, kernel):
    op, device = kernel
    make = Maker(device, dtype)
    # The operands are views into NaNs, which padding to a tile must not pick up.
    a = torch.full((20, 96), NAN, device=device, dtype=dtype)[:19, :75].copy_(make(19, 75))
    b = torch.full((96, 32), NAN, device=device, dtype=dtype)[:75, :21].copy_(make(75, 21))
    a[3, 2], a[18, 0], b[74, 20] = INF, NAN, -INF
    assert_matches(op, pytorch_gemm, a, b)


def test_the_epilogue_works_on_the_unrounded_product(kernel):
    op, device = kernel
    a = torch.full((16, 64), 64.0, device=device, dtype=torch.float16)
    unread = torch.full((16, 16), NAN, device=device, dtype=torch.float16)
    assert (op(a, a.T, unread, 2.0**-10, 0.0) == 256).all()
    assert (op(a, a.T, out_dtype=torch.float32) == 64**3).all()


python_backends = pytest.mark.parametrize("backend", ["triton", "cutile"])


@pytest.mark.gpu
@python_backends
def test_a_batch_larger_than_a_grid_dimension(backend):
    make = Maker("cuda", torch.bfloat16)
    args = make(70000, 4, 4), make(70000, 4, 4), make(70000, 1, 4)
    assert_matches(lambda *args: gemm(*args, backend=backend), pytorch_gemm, *args)


@pytest.mark.gpu
@pytest.mark.large
@python_backends
def test_an_output_or_operand_of_70000_by_32768(backend):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    make = Maker("cuda", torch.bfloat16)
    a, b = make(70000, 16), make.weight(32768, 16)
    out = gemm(a, b.T, backend=backend)
    for whole, *ends in [
        (out, a[-8:], b.T),
        (gemm(out, b, backend=backend), out[-8:], b),
        (gemm(out.T, a, backend=backend), out[:, -8:].T, a),
        (gemm(a, b.T, out, backend=backend), a[-8:], b.T, out[-8:]),
    ]:
        assert_matches(lambda *_, whole=whole: whole[-8:], pytorch_gemm, *ends)
    del out, whole, ends
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.large
@python_backends
def test_batches_that_lie_2_to_the_31_elements_apart(backend):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    make = Maker("cuda", torch.bfloat16)
    a, b = make(2, 65536, 16), make(2, 16, 32768)
    corner = gemm(a, b, backend=backend)[:, -8:].clone()
    assert_matches(lambda *_: corner, pytorch_gemm, a[:, -8:], b)
    torch.cuda.empty_cache()


@pytest.mark.gpu
@python_backends
def test_a_kernel_that_starts_early_waits_for_its_operands(backend):
    make = Maker("cuda", torch.bfloat16)
    # Few tiles and a long K: most SMs are free for the next kernel long before the result exists.
    x, weight, square = make(256, 65536), make.weight(256, 65536), make.weight(256, 256)

    def chain(after_each):
        out = gemm(x, weight.T, backend=backend)
        for _ in range(3):
            after_each()
            out = gemm(out, square.T, backend=backend)
        return out

    chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        overlapped = chain(lambda: None)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(overlapped, chain(torch.cuda.synchronize))


@pytest.mark.gpu
@python_backends
def test_mixed_devices_are_an_error(backend):
    x = torch.ones(8, 8, device="cuda")
    with pytest.raises(RuntimeError, match=f"gemm_{backend}: c is on device cpu"):
        gemm(x, x, x.cpu(), backend=backend)


def attention_layer(product, attention):
    def layer(x, weight, bias):
        q, k, v = product(x, weight.T, bias).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        mixed = attention(q, k, v, None, True).transpose(1, 2).flatten(2)
        # An odd width, which TMA can neither read nor write in place.
        return product(mixed[..., 1:], weight[:63, 1:], None, 0.5)

    return layer


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@python_backends
def test_inductor_trains_a_layer_and_sees_the_triton_kernels(backend, dynamic):
    torch.compiler.reset()
    ours = attention_layer(
        lambda *args: gemm(*args, backend=backend), torch.ops.Kernels.flash_attention_triton
    )
    pytorch = attention_layer(pytorch_gemm, pytorch_attention)
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic)
    make = Maker("cuda", torch.bfloat16)
    weight, bias = make.weight(192, 64), make(192)
    _, sources = run_and_get_code(
        assert_trains_alike, compiled, pytorch, make(5, 70, 64), weight, bias
    )
    assert "def forward(" in sources[0]
    assert "def key_value_gradients(" in sources[1]
    assert ("_gemm(" in sources[0]) == (backend == "triton")
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in range(2, 12) if dynamic else ():
            assert_trains_alike(compiled, pytorch, make(batch, 16 * batch + 1, 64), weight, bias)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_inductor_with_cuda_graphs(backend):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def compiled(q, k, v):
        return torch_kernels.flash_attention(q, k, v, backend=backend)

    for seed in range(4):  # Warm up, record, replay, replay.
        args = Maker("cuda", torch.bfloat16, seed)(3, 2, 2, 70, 64).unbind()
        assert_matches(compiled, pytorch_attention, *args)

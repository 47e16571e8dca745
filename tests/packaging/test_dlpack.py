"""torch_kernels.dlpack, with tensors of torch, CuPy, JAX and no library at all."""

import ast
import ctypes
import gc
import inspect
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.op_table import NATIVE_OPS, Case
from tests.support import c_api
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.bridge_table import HALF_ONLY
from tests.support.toolchain import run
from torch_kernels import _native, dlpack

gpu = pytest.mark.gpu
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


class Foreign:
    """A tensor of a library that has no from_dlpack."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)


class Unversioned(Foreign):
    """A producer from before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)


class OnGpu:
    """Enough of a tensor to reach the checks that come before its data is asked for."""

    def __init__(self, index=0):
        self.index = index

    def __dlpack_device__(self):
        return (2, self.index)


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def assert_right(ours, pytorch, *args):
    if args[0].dtype == torch.float64:
        torch.testing.assert_close(ours(*args), pytorch(*args), rtol=1e-12, atol=1e-12)
    else:
        assert_matches(ours, pytorch, *args)


def stall():
    """Keeps the current stream busy for about 50 ms, so that a missing wait shows."""
    torch.cuda._sleep(100_000_000)


def test_stub_agrees_with_the_module():
    stub = ast.parse(Path(dlpack.__file__).with_name("dlpack.pyi").read_text())
    declared = {
        node.name: node for node in stub.body if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    public = {name for name in dir(dlpack) if not name.startswith("_")}
    assert {name for name in declared if not name.startswith("_")} == public

    for name in public - {"Array", "Activation", "synchronize"}:
        parameters = declared[name].args
        for parameter in parameters.args + parameters.kwonlyargs:
            parameter.annotation = None
        assert f"({ast.unparse(parameters)})" == str(inspect.signature(getattr(dlpack, name)))
    members = {line.targets[0].id: line.value.value for line in declared["Activation"].body}
    assert members == dict(dlpack.Activation.__members__)


X = OnGpu()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dlpack.gemm(X), TypeError, "missing the argument 'b'"),
        (lambda: dlpack.gemm(X, X, a=X), TypeError, "multiple values for argument 'a'"),
        (lambda: dlpack.gelu(X, False, 0), TypeError, "too many positional"),
        (lambda: dlpack.gelu(X, fast=True), TypeError, "unexpected keyword argument 'fast'"),
        (lambda: dlpack.gelu([1.0]), TypeError, "gelu: x must be a DLPack tensor, got list"),
        (lambda: dlpack.gemm(X, None), TypeError, "b must be a DLPack tensor, got NoneType"),
        (lambda: dlpack.gelu(X, "none"), TypeError, "approximate must be a bool, got str"),
        (lambda: dlpack.gemm(X, X, alpha="2"), TypeError, "alpha must be a number, got str"),
        (lambda: dlpack.linear(X, X, activation=1.5), TypeError, "must be an int, got float"),
        (lambda: dlpack.gelu(X, stream=-1), TypeError, "stream must be a stream object"),
        (lambda: dlpack.gemm(X, X, out_dtype=torch.int16), ValueError, "got torch.int16"),
        (lambda: dlpack.gelu(np.ones(3)), ValueError, "x must be a CUDA tensor, got a CPU tensor"),
        (lambda: dlpack.linear(X, X, torch.ones(3)), ValueError, "bias must be a CUDA tensor"),
        (lambda: dlpack.gemm(X, OnGpu(1)), ValueError, "b must be on cuda:0 .* got cuda:1"),
    ],
)
def test_bad_call_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", [None, "float32", torch.bfloat16, np.float32, np.dtype("f2")])
def test_valid_call_says_why_cuda_is_unavailable(dtype):
    reason = _native.cuda_unavailable_reason()
    if reason is None:
        pytest.skip("CUDA is available")
    with pytest.raises(RuntimeError) as caught:
        dlpack.gemm(X, X, None, 2, out_dtype=dtype, stream=0)
    assert str(caught.value) == f"gemm: {reason}"


@gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
class TestValues:
    def test_gemm_with_broadcast_batch_and_c(self, dtype):
        a, b, c = (randn(*shape, dtype=dtype) for shape in [(3, 70, 40), (40, 24), (24,)])
        assert_right(
            lambda a, b, c: dlpack.gemm(a, b, c, alpha=0.5, beta=2),
            lambda a, b, c: 0.5 * (a @ b) + 2 * c,
            *(a, b, c),
        )

    @pytest.mark.parametrize("transpose_a", [False, True])
    @pytest.mark.parametrize("transpose_b", [False, True])
    def test_gemm_of_transposed_and_offset_views(self, dtype, transpose_a, transpose_b):
        def view(rows, columns, transpose):
            if transpose:
                return view(columns, rows, False).mT
            return randn(2, rows, columns + 1, dtype=dtype)[..., 1:]

        a, b = view(33, 19, transpose_a), view(19, 27, transpose_b)
        assert_right(dlpack.gemm, torch.matmul, a, b)

    @pytest.mark.parametrize(("m", "n", "k"), [(1, 9, 16), (9, 1, 16), (9, 7, 1), (0, 8, 8)])
    def test_degenerate_gemm(self, dtype, m, n, k):
        assert_right(dlpack.gemm, torch.matmul, randn(m, k, dtype=dtype), randn(k, n, dtype=dtype))

    def test_linear_with_every_option(self, dtype):
        args = [randn(*shape, dtype=dtype) for shape in [(2, 35, 48), (56, 48), (56,), (2, 35, 56)]]
        assert_right(
            lambda *args: dlpack.linear(*args, activation=dlpack.Activation.SILU),
            lambda x, weight, bias, residual: F.silu(F.linear(x, weight, bias)) + residual,
            *args,
        )

    @pytest.mark.parametrize("approximate", ["none", "tanh"])
    def test_gelu_of_a_transposed_view(self, dtype, approximate):
        assert_right(
            lambda x: dlpack.gelu(x, approximate == "tanh"),
            lambda x: F.gelu(x, approximate=approximate),
            randn(37, 65, dtype=dtype).T,
        )


PUBLIC_OPS = [op for op in NATIVE_OPS if not op.name.startswith("_")]
# cuBLASLt serves none.
HOPPER_ONLY = ("grouped_gemm", "scaled_gemm", "conv2d", "conv2d_nhwc", "linear_norm", "moe")


def test_the_module_has_exactly_the_public_ops():
    functions = {name for name in dir(dlpack) if inspect.isbuiltin(getattr(dlpack, name))}
    assert functions - {"synchronize"} == {op.name for op in PUBLIC_OPS}


@gpu
@pytest.mark.parametrize("op", PUBLIC_OPS, ids=lambda op: op.name)
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_every_op(op, dtype):
    for sample in op.typical or op.samples:
        args = Case(op, sample).args("cuda", dtype)
        may_refuse = op.name in HOPPER_ONLY or (op.name in HALF_ONLY and dtype == torch.float32)
        if may_refuse and c_api.plan(op.name, *args).route == c_api.Route.NONE:
            with pytest.raises(NotImplementedError, match=op.name):
                getattr(dlpack, op.name)(*args)
        else:
            assert_matches(getattr(dlpack, op.name), op.pytorch, *args)


@gpu
def test_batch_past_the_grid_limit():
    a, b = randn(2, 70000, 4, 4, dtype=torch.float32)
    assert_right(dlpack.gemm, torch.matmul, a, b)


@gpu
def test_out_dtype():
    a, b = randn(2, 64, 64).sign()  # every sum is exact
    result = dlpack.gemm(a, b, out_dtype="float32")
    torch.testing.assert_close(result, a.float() @ b.float(), rtol=0, atol=0)


@gpu
def test_statuses_become_exceptions():
    with pytest.raises(ValueError, match=r"gemm: b has shape \[4, 5\]"):
        dlpack.gemm(randn(2, 3), randn(4, 5))
    with pytest.raises(
        ValueError, match="target has dtype float16, but needs int32, int64 or uint8"
    ):
        dlpack.linear_cross_entropy(randn(2, 3), randn(4, 3), randn(2))
    with pytest.raises(MemoryError, match="has no room for"):
        dlpack.gelu(randn(1).expand(2**40))
    assert_right(dlpack.gelu, F.gelu, randn(8))


@gpu
@pytest.mark.parametrize("producer", [Foreign, Unversioned])
def test_library_without_from_dlpack_gets_an_array(producer):
    x = randn(5, 8, dtype=torch.bfloat16)
    array = dlpack.gelu(producer(x))
    assert isinstance(array, dlpack.Array)
    assert (array.shape, array.dtype) == ((5, 8), "bfloat16")
    assert array.__dlpack_device__() == (2, x.device.index)
    with pytest.raises(BufferError, match="only shared in place"):
        array.__dlpack__(copy=True)

    twice, imported = dlpack.gelu(array), torch.from_dlpack(producer(array))
    del array
    assert torch.equal(imported, dlpack.gelu(x))
    assert torch.equal(torch.from_dlpack(twice), dlpack.gelu(imported))


@gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_streams_wait_for_each_other(own_stream):
    values = randn(4096)
    expected, x = dlpack.gelu(values), torch.zeros_like(values)
    stream = torch.cuda.Stream() if own_stream else None
    torch.cuda.synchronize()

    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        x.copy_(values)
        array = dlpack.gelu(Foreign(x), stream=stream)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(torch.from_dlpack(array), expected)


@gpu
def test_input_is_held_until_it_has_been_read():
    x, stream = randn(4096), torch.cuda.Stream()
    expected = dlpack.gelu(x)
    dlpack.synchronize()
    gc.collect()
    before = torch.cuda.memory_allocated()

    with torch.cuda.stream(stream):
        stall()
    array = dlpack.gelu(Foreign(x.clone()), stream=stream.cuda_stream)
    assert torch.cuda.memory_allocated() > before
    torch.zeros_like(x)  # would reuse the clone's memory, were it free
    dlpack.synchronize()
    assert torch.cuda.memory_allocated() == before
    assert torch.equal(torch.from_dlpack(array), expected)


@gpu
def test_result_is_not_reused_while_a_stream_reads_it():
    x = randn(1 << 20)
    zeros, expected = torch.zeros_like(x), dlpack.gelu(x)
    copy = torch.zeros_like(x)
    dlpack.synchronize()

    with torch.cuda.stream(torch.cuda.Stream()):
        result = dlpack.gelu(x)
        stall()
        copy.copy_(result)
        del result
    dlpack.gelu(zeros)
    torch.cuda.synchronize()
    assert torch.equal(copy, expected)


@gpu
def test_threads():
    pairs = [tuple(randn(2, 64, 64, dtype=torch.float32)) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda pair: dlpack.gemm(*pair), pairs))
    for (a, b), result in zip(pairs, results, strict=True):
        assert torch.equal(result, dlpack.gemm(a, b))


def on_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@gpu
def test_a_thread_is_left_without_a_context():
    """On a machine with several GPUs, that would be one on GPU 0."""
    array = dlpack.gelu(Foreign(randn(8)))

    def work():
        dlpack.gelu(dlpack.gelu(array))
        dlpack.synchronize()
        context = ctypes.c_void_p()
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    assert on_a_new_thread(work) is None


@gpu
def test_no_context_is_made_on_another_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    program = """
import torch
from concurrent.futures import ThreadPoolExecutor
from torch_kernels import dlpack
torch.cuda.set_device(1)
x = torch.ones(8, device="cuda")
dlpack.gelu(x)
ThreadPoolExecutor(1).submit(dlpack.synchronize).result()
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    run(sys.executable, "-c", program)


@gpu
def test_an_array_states_a_version_of_dlpack_that_has_its_dtype():
    def version(array):
        capsule = array.__dlpack__(max_version=(1, 1))
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )(capsule, b"dltensor_versioned")
        return tuple((ctypes.c_uint32 * 2).from_address(pointer))

    assert [*map(version, dlpack.quantize(Foreign(randn(4, 16))))] == [(1, 1), (1, 0)]


@gpu
def test_graph_capture_is_refused():
    x = randn(8)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.neg()
        with pytest.raises(NotImplementedError, match="cannot capture"):
            dlpack.gelu(x, stream=torch.cuda.current_stream())


def assert_library_round_trip(to_library, array_type, dtype):
    def fused(x, weight, bias, residual):
        return F.gelu(F.linear(x, weight, bias)) + residual

    args = [randn(*shape, dtype=dtype) for shape in [(40, 64), (72, 64), (72,), (40, 72)]]
    result = dlpack.linear(*map(to_library, args), activation=dlpack.Activation.GELU)
    assert isinstance(result, array_type)
    assert_accurate(torch.from_dlpack(result), fused(*args), fused(*map(to_float64, args)))


@gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_cupy(dtype):
    cupy = pytest.importorskip("cupy")
    assert_library_round_trip(cupy.from_dlpack, cupy.ndarray, dtype)
    with cupy.cuda.Stream(non_blocking=True):
        assert_library_round_trip(cupy.from_dlpack, cupy.ndarray, dtype)


@gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_jax(dtype):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no CUDA backend")
    assert_library_round_trip(jax.numpy.from_dlpack, jax.Array, dtype)

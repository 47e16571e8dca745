"""Tensors and kernels between PyTorch and TVM, in both directions."""

import gc
import re
import subprocess
import sys
import weakref

import pytest
import torch
import tvm
import tvm_ffi
from tvm import te

import tvm_bridge
from tests.op_table import GELU, NATIVE_OPS, Maker, dtypes, native_cases
from tests.support import c_api
from tests.support.accuracy import assert_matches
from tests.support.differentiation import as_tuple, assert_trains_alike
from tests.support.toolchain import ROOT, run
from tvm_bridge import as_torch_op, to_torch, to_tvm
from tvm_bridge.runtime._tensors import on_current_stream


@dtypes(torch.bfloat16, torch.float16, torch.float32, torch.int64, torch.bool)
def test_memory_is_shared_both_ways(dtype, device):
    tensor = torch.zeros(4, 16, device=device, dtype=dtype)
    array = to_tvm(tensor, copy=False)
    assert (str(array.dtype), tuple(array.shape)) == (str(dtype).removeprefix("torch."), (4, 16))
    to_torch(array)[1, 2] = 1
    assert tensor[1, 2] == 1
    assert to_torch(to_tvm(tensor, copy=True)).data_ptr() != tensor.data_ptr()


def test_shared_memory_lives_as_long_as_either_side(device):
    tensor = torch.arange(64.0, device=device)
    storage = weakref.ref(tensor.untyped_storage())
    back = to_torch(to_tvm(tensor))
    del tensor
    gc.collect()
    assert storage() is not None
    assert back.tolist() == [*range(64)]
    del back
    assert storage() is None

    own = to_torch(tvm.runtime.tensor(torch.arange(64.0).numpy(), tvm.device(device)))
    gc.collect()
    assert own.tolist() == [*range(64)]


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (lambda x: x.T, "strides"),
        (lambda x: x[:1].expand(4, 16), "strides"),
        (lambda x: x.flatten()[1:], "64 bytes"),
        (torch._neg_view, "negated"),
    ],
    ids=["transposed", "expanded", "offset", "negated"],
)
def test_a_layout_that_tvm_rejects_is_copied_or_refused(view, reason, device):
    tensor = view(Maker(device, torch.float32)(4, 16).requires_grad_())
    assert torch.equal(to_torch(to_tvm(tensor)), tensor)
    with pytest.raises(ValueError, match=f"copy is False.*{reason}"):
        to_tvm(tensor, copy=False)


def test_what_is_no_dense_tensor_is_refused():
    with pytest.raises(TypeError, match="tensor is a list"):
        to_tvm([1.0])
    with pytest.raises(ValueError, match="sparse_coo"):
        to_tvm(torch.eye(2).to_sparse())
    with pytest.raises(TypeError, match="array is a Tensor, but needs a TVM tensor"):
        to_torch(torch.ones(1))


def packed(name):
    tvm_bridge.load_library()
    return tvm_ffi.get_global_func(f"torch_kernels.{name}")


def test_every_op_is_a_packed_function_in_a_library_free_of_torch_and_python():
    assert all(packed(op.name) for op in NATIVE_OPS)
    needed = re.findall(r"NEEDED.*\[lib([\w+]+)", run("readelf", "-d", tvm_bridge.library_path()))
    system = {"stdc++", "m", "gcc_s", "c", "dl", "rt", "pthread"}
    assert set(needed) - system == {"torch_kernels"}
    hidden = "import sys, tvm_bridge; sys.modules['torch'] = None; tvm_bridge.load_library()"
    subprocess.run([sys.executable, "-c", hidden], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({0: None}, TypeError, "gemm: a needs to be a tensor"),
        ({3: "1"}, TypeError, "alpha needs to be a number"),
        ({5: "float7x"}, TypeError, "out_dtype needs to be a dtype"),
        ({5: "float16"}, ValueError, "out_dtype is float16"),
        ({5: tvm.DataType("bfloat16")}, ValueError, "out_dtype is bfloat16"),
        ({6: 3}, TypeError, "out needs to be a tensor"),
        (
            {7: 3},
            TypeError,
            "got 8 arguments, but needs a, b, c, alpha, beta, out_dtype, and then 1",
        ),
        ({}, RuntimeError, "the kernels need CUDA tensors"),
    ],
)
def test_a_bad_packed_call_is_explained(change, error, message):
    x, out = to_tvm(torch.ones(4, 4)), to_tvm(torch.ones(4, 4))
    args = dict(enumerate([x, x, None, 1, 1.0, None, out])) | change
    with pytest.raises(error, match=message):
        packed("gemm")(*args.values())


@pytest.mark.parametrize("scale", [None, 2, 0.5])
def test_an_optional_float_is_none_or_a_number(scale):
    x, mask = to_tvm(torch.ones(1, 1, 4, 4)), to_tvm(torch.ones(4, dtype=torch.bool))
    # Only a call with valid arguments gets this far.
    with pytest.raises(RuntimeError, match="attention: the kernels need CUDA tensors"):
        packed("attention")(x, x, x, mask, 0.0, False, scale, False, None, -1, -1, False, x)


def call_packed(case, args, outputs):
    defaults = [argument.default_value for argument in case.ours._schema.arguments[len(args) :]]
    values = [
        tvm_ffi.from_dlpack(value) if torch.is_tensor(value) else value
        for value in (*args, *defaults, *outputs)
    ]
    values = [str(x).removeprefix("torch.") if isinstance(x, torch.dtype) else x for x in values]
    with on_current_stream(args[0].device):
        packed(case.op.name)(*values)


@pytest.mark.hopper
@native_cases
def test_a_packed_function_gives_the_bits_of_the_op(case):
    args = case.args("cuda", torch.bfloat16)
    expected = as_tuple(case.ours(*args))
    outputs = [
        torch.full_like(out, torch.nan if out.is_floating_point() else 1) for out in expected
    ]
    if case.sample not in case.op.unserved:
        call_packed(case, args, outputs)
        assert all(map(torch.equal, outputs, expected))
    elif c_api.plan(case.op.name, *args).route == c_api.Route.VENDOR:
        call_packed(case, args, outputs)
        assert_matches(lambda *_: outputs[0], case.pytorch, *args)
    else:
        with pytest.raises(RuntimeError, match=case.op.name):
            call_packed(case, args, outputs)


def on_a_busy_stream(function, args, new_args):
    """Calls `function` behind a wait and a copy, which another stream would overtake."""
    function(*args)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        torch._foreach_copy_(args, new_args)
        out = function(*args)
    torch.cuda.synchronize()
    return out


@pytest.mark.hopper
def test_a_packed_function_runs_on_tvms_stream():
    def linear(x, weight):
        out = x.new_empty(len(x), len(weight))
        with on_current_stream(x.device):
            packed("linear")(to_tvm(x), to_tvm(weight), None, None, GELU, to_tvm(out))
        return out

    # An odd width needs scratch memory.
    old, new = ([Maker("cuda", torch.float16, seed)(300, 67) for _ in "xw"] for seed in (0, 1))
    expected = torch.ops.Kernels.linear(*new, None, None, GELU)
    assert torch.equal(on_a_busy_stream(linear, old, new), expected)


def compile_rows(device, input_count, *formulas, scalars=()):
    """Elementwise formulas on float32 matrices of any number of rows, and 8 columns."""
    shape = te.var("rows", "int64"), 8
    inputs = [te.placeholder(shape, name=f"x{i}") for i in range(input_count)]

    def elementwise(formula, name):
        return te.compute(shape, lambda i, j: formula(*(x[i, j] for x in inputs)), name=name)

    outputs = [elementwise(formula, f"out{index}") for index, formula in enumerate(formulas)]
    schedule = tvm.s_tir.Schedule(te.create_prim_func([*inputs, *scalars, *outputs]))
    if device == "cpu":
        return tvm.compile(schedule.mod, "llvm")
    for output in outputs:
        row, column = schedule.get_loops(schedule.get_sblock(output.name))
        schedule.bind(row, "blockIdx.x")
        schedule.bind(column, "threadIdx.x")
    return tvm.compile(schedule.mod, tvm.target.Target.from_device("cuda"))


@pytest.fixture
def scaled_square(device):
    """`a * a * b`, whose backward is a TVM function of two outputs."""
    gradients = as_torch_op(
        f"test::square_gradients_{device}",
        compile_rows(device, 3, lambda g, a, b: 2 * g * a * b, lambda g, a, b: g * a * a),
        [lambda grad, a, b: a, lambda grad, a, b: b],
    )
    forward = compile_rows(device, 2, lambda a, b: a * a * b)
    return as_torch_op(f"square_{device}", forward, lambda a, b: a, backward=gradients)


def pytorch_square(a, b):
    return a * a * b


def test_a_tvm_function_trains_as_an_op(scaled_square, device):
    assert scaled_square is getattr(torch.ops.tvm_bridge, f"square_{device}")
    make = Maker(device, torch.float32)
    assert_trains_alike(scaled_square, pytorch_square, make(5, 8), make(5, 8))
    assert_trains_alike(scaled_square, pytorch_square, make(8, 5).T, make(6, 8)[1:])
    args = make(5, 8).requires_grad_(), make(5, 8)
    assert set(torch.library.opcheck(scaled_square.default, args).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_it_compiles_once_for_every_batch(scaled_square, device):
    torch.compiler.reset()
    compiled = torch.compile(lambda a, b: scaled_square(a + 1, b), fullgraph=True, dynamic=True)
    make = Maker(device, torch.float32)
    for rows in (3, 5, 9):
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            args = make(rows, 8), make(rows, 8)
            assert_trains_alike(compiled, lambda a, b: pytorch_square(a + 1, b), *args)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_it_runs_on_the_current_stream_and_in_a_cuda_graph(scaled_square):
    old, new = (list(Maker("cuda", torch.float32, seed)(2, 64, 8)) for seed in (0, 1))
    out = on_a_busy_stream(scaled_square, old, new)
    assert_matches(lambda *_: out, pytorch_square, *new)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = scaled_square(*old)
    old[0].normal_()
    graph.replay()
    assert_matches(lambda *_: out, pytorch_square, *old)
    with pytest.raises(RuntimeError, match="need one device"):
        scaled_square(old[0], old[1].cpu())


def test_scalars_and_a_backward_in_pytorch():
    factor = te.var("factor", "float32")

    def like_x(x, factor: float):
        return x

    module = compile_rows("cpu", 1, lambda x: x * factor, scalars=[factor])
    scale = as_torch_op("scale", module, like_x, lambda grad, x, factor: grad * factor)
    assert_trains_alike(scale, torch.mul, Maker("cpu", torch.float32)(3, 8), 2.5)


def test_a_missing_derivative_is_an_error_never_a_zero():
    double = as_torch_op("double_it", compile_rows("cpu", 1, lambda x: 2 * x), lambda x: x)
    x = torch.ones(2, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"double_it.*no autograd formula"):
        double(x).sum().backward()
    with pytest.raises(NotImplementedError, match="double_it has no forward-mode derivative"):
        torch.func.jvp(double, (x.detach(),), (x.detach(),))


def test_bad_definitions_and_calls_are_explained():
    module = compile_rows("cpu", 1, lambda x: 2 * x)
    with pytest.raises(ValueError, match="name is 'a b'"):
        as_torch_op("a b", module, lambda x: x)
    with pytest.raises(TypeError, match=r"call tvm\.compile first"):
        as_torch_op("bad", tvm.IRModule(), lambda x: x)
    with pytest.raises(TypeError, match="needs a function per output"):
        as_torch_op("bad", module, [(2, 8)])
    with pytest.raises(TypeError, match=r"takes \*inputs, but needs to name each input"):
        as_torch_op("bad", module, lambda *inputs: inputs[0])
    two_gradients = as_torch_op("bad", module, lambda x: x, lambda grad, x: (grad, grad))
    with pytest.raises(RuntimeError, match="returned 2 gradients, but needs to return 1"):
        two_gradients(torch.ones(2, 8, requires_grad=True)).sum().backward()
    with pytest.raises((TypeError, ValueError), match=r"Tensor\(\[rows, 8\]"):
        two_gradients(torch.ones(2, 9))

"""A failure is reported as what it is, and affects nothing but its own call."""

import math
import os
import sys

import pytest
import torch
from accelerate.utils.memory import should_reduce_batch_size

import ort_bridge
import torch_kernels
from tests.op_table import Maker
from tests.support import c_api
from tests.support.onnx_models import Function, export_quietly, run_session
from tests.support.toolchain import ROOT, run
from torch_kernels import _native
from torch_kernels.ops._core._registration import ROWS

K = torch.ops.Kernels
every_mode = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
with_cuda_build = pytest.mark.skipif(_native.cuda_version() is None, reason="a CPU-only build")


def assert_runs_out_of_memory(function, message):
    with pytest.raises(torch.OutOfMemoryError, match=message) as caught:
        function()
    assert should_reduce_batch_size(caught.value)


@pytest.mark.gpu
@every_mode
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["kernel", "reference"])
def test_an_output_that_does_not_fit(dtype, mode):
    with mode():
        tall = torch.ones(2**20, 8, device="cuda", dtype=dtype, requires_grad=True)
        assert_runs_out_of_memory(lambda: K.linear(tall, tall), "CUDA out of memory")
        assert K.linear(tall[:2], tall[:2]).tolist() == [[8, 8], [8, 8]]


@pytest.mark.hopper
@every_mode
def test_scratch_memory_that_does_not_fit(mode):
    x = torch.ones(2**17, 8, device="cuda", dtype=torch.bfloat16)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.1)
    try:
        with mode():
            assert_runs_out_of_memory(lambda: K.mlp(x, x, None, x.T, None), "mlp: .* scratch")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@with_cuda_build
@pytest.mark.parametrize(
    ("raised", "seen"),
    [(torch.OutOfMemoryError, torch.OutOfMemoryError), (IndexError, RuntimeError)],
)
def test_the_binding_passes_on_why_a_reference_failed(raised, seen, monkeypatch):
    def fail(*args):
        raise raised("the cause")

    monkeypatch.setattr(ROWS[K.gelu.default], "fallback", fail)
    as_on_a_gpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    with pytest.raises(RuntimeError, match=r"^gelu: the cause") as caught:
        K.gelu.default.redispatch(as_on_a_gpu, torch.ones(4))
    assert caught.type is seen


def row_losses(x, weight, target):
    return torch_kernels.linear_cross_entropy(x, weight, target, reduction="none")


def in_c(args, _):
    return lambda *args: c_api.run("linear_cross_entropy", *args, None, -100, 0)


def in_ort(args, folder):
    export_quietly(Function(row_losses), tuple(x.cpu() for x in args), folder / "loss.onnx")
    session = ort_bridge.create_session(folder / "loss.onnx", "cuda")
    return lambda *args: run_session(session, args)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("runtime", [in_c, pytest.param(in_ort, marks=pytest.mark.ort_cuda)])
def test_a_target_out_of_range_spoils_only_its_own_row(runtime, tmp_path):
    t = Maker("cuda", torch.float16)
    x, weight, target = args = t(18, 24), t.weight(40, 24), t.targets(40, 18)
    loss = runtime(args, tmp_path)
    expected = loss(*args)
    assert expected.isfinite().all()
    for bad in -1, 40, 2**40:
        rows = torch.tensor([5], device="cuda")
        spoilt = expected.index_fill(0, rows.to(expected.device), math.nan)
        ours = loss(x, weight, target.index_fill(0, rows, bad))
        torch.testing.assert_close(ours, spoilt, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(loss(*args), expected)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "session", ["create_session(model, 'cpu')", "register_custom_ops(options)"]
)
def test_a_process_can_fork_after_a_cpu_session(session):
    program = f"""
import ctypes, os, onnxruntime, ort_bridge
model = ort_bridge.create_gelu_test_model().SerializeToString()
options = onnxruntime.SessionOptions()
session = ort_bridge.{session}
if os.fork() == 0:
    os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run(sys.executable, "-c", program, cwd=ROOT).split() == ["0"]


@pytest.fixture(scope="module")
def fake_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = ROOT / "tests/native/fake_driver.c"
    run("cc", "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1")
    run("cc", "-shared", "-fPIC", "-DAS_CUDA", source, "-o", folder / "libcuda.so.1")
    return folder


@with_cuda_build
@pytest.mark.parametrize(
    ("archs", "driver_lead", "expected"),
    [
        ("90 90", 0, "True True"),
        ("80", 0, "True False"),
        ("75", 0, "False False"),
        ("120", 0, "True False"),
        ("120", -10, "False False"),  # The driver is too old for our PTX.
        ("90", -1000, "False False"),
        ("90 80", 0, "libcuda False False"),  # Only CUDA knows which of them is visible.
    ],
)
def test_onnx_runtime_learns_of_the_gpus_without_cuda(fake_driver, archs, driver_lead, expected):
    program = """
import ctypes, sys
core = ctypes.CDLL(sys.argv[1])
core.tk_private_serves_a_gpu.restype, core.tk_find_op.restype = ctypes.c_bool, ctypes.c_void_p
ops = (ctypes.c_void_p(core.tk_find_op(name)) for name in (b"gelu", b"conv2d"))
served = list(map(core.tk_private_serves_a_gpu, ops))
print(*served, ";", flush=True)
from ort_bridge._library import why_no_gpu_kernels
assert (why_no_gpu_kernels() is None) == served[0]
"""
    driver = c_api.core.tk_cuda_version() + driver_lead
    environment = {"LD_LIBRARY_PATH": str(fake_driver), "ARCHS": archs, "DRIVER": str(driver)}
    printed = run(sys.executable, "-c", program, _native.core_library_path(), env=environment)
    assert printed.partition(";")[0].split() == expected.split()


@pytest.mark.gpu
@pytest.mark.slow
def test_a_gpu_whose_driver_cannot_compile_our_ptx_has_no_route():
    program = """
import ctypes, torch
from tests.support import c_api
x, plan = c_api._describe(torch.ones(4)), c_api.TkPlan()
x.device_type = c_api._DEVICE_TYPES["cuda"]
values = (c_api.TkValue * 2)(c_api.TkValue(tensor=ctypes.pointer(x)))
c_api._check(c_api.core.tk_plan(c_api.core.tk_find_op(b"gelu"), values, ctypes.byref(plan)))
print(plan.route, plan.reason.decode())
"""
    paths = os.pathsep.join(map(str, [ROOT, *sys.path]))
    settings = {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1", "PYTHONPATH": paths}
    printed = run(
        sys.executable, "-c", program, env=os.environ | settings | {"CUDA_CACHE_DISABLE": "1"}
    )
    assert printed.startswith("0 the driver cannot compile")

"""OpenCL as a target. Other files run their tests of the language there, by `ALSO_ON_OPENCL`."""

import math
import os
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm

import tvm_bridge
from tests.support.loop_kernels import NEEDS_OPENCL, assert_as_python, define
from tvm_bridge import kernel
from tvm_bridge.loops import _variant
from tvm_bridge.loops._arguments import _DTYPES
from tvm_bridge.loops.vendors import _opencl, _targets

pytestmark = NEEDS_OPENCL


def axpy(x, out, a=2.0):
    for i in range(len(out)):
        out[i] += a * x[i]


@pytest.fixture
def launches(monkeypatch):
    """The threads in a block of each."""
    seen, launch = [], _opencl.OpenCLRunner._launch

    def record(self, buffers, name, blocks, threads, values):
        seen.append(threads)
        launch(self, buffers, name, blocks, threads, values)

    monkeypatch.setattr(_opencl.OpenCLRunner, "_launch", record)
    return seen


@pytest.fixture
def pretend(monkeypatch):
    """Makes the driver offer devices that differ from its own in these ways."""
    real, cl = _opencl.find_device(), _opencl._pyopencl()
    facts = {x: getattr(real, x) for x in ("name", "type", "extensions", "single_fp_config")}

    def offer(*changes):
        devices = [types.SimpleNamespace(**facts | each) for each in changes]
        platform = types.SimpleNamespace(get_devices=lambda: devices)
        monkeypatch.setattr(cl, "get_platforms", lambda: [platform])
        _opencl.has_gpu.cache_clear()

    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    yield offer
    _opencl.has_gpu.cache_clear()


def test_the_target_of_a_call_overrides_that_of_the_kernel(launches):
    x, out = np.ones(9, np.float32), np.zeros(9, np.float32)
    for own, given, count in (None, None, 0), (None, "opencl", 1), ("opencl", "llvm", 0):
        launches.clear()
        kernel(axpy, target=own)(x, out, target=given)
        assert len(launches) == count
    tvm_bridge.optimize_hint({"tile": 64, "per_thread": 1})(kernel(target="opencl")(axpy))(x, out)
    assert launches == [64]
    assert out.tolist() == [8] * 9
    with pytest.raises(ValueError, match="axpy: target is 'metal', but needs to be one of"):
        kernel(axpy)(x, out, target="metal")
    with pytest.raises(ValueError, match=r"kind is 'metal', but must be one of .*'rocm'"):
        kernel(axpy).source(x, out, target="metal")
    with pytest.raises(ValueError, match="the target is cuda, but the tensors are on the CPU"):
        kernel(axpy)(x, out, target="cuda")
    for method in "tune", "profile":
        with pytest.raises(NotImplementedError, match=f"{method} is for llvm and cuda, not opencl"):
            getattr(kernel(axpy, target="opencl"), method)(x, out)


def test_a_parameter_named_target_stays_the_functions(launches):
    @kernel(target="opencl")
    def error(x, target, out):
        for i in range(len(out)):
            out[i] = x[i] - target[i]

    error.as_op("opencl_test::error", outputs=lambda x, target: x)
    x, out = torch.ones(3), torch.zeros(3)
    error(x, target=3 * x, out=out)
    assert out.tolist() == torch.ops.opencl_test.error(x, 3 * x).tolist() == [-2] * 3
    assert len(launches) == 2


def test_every_dtype_converts_to_every_other_as_on_the_cpu(tmp_path):
    names = range(len(_DTYPES))
    stores = "".join(f"\n  y{b}[{a}, i] = x{a}[i]" for a in names for b in names)
    parameters = ", ".join(f"{role}{n}" for role in "xy" for n in names)
    text = f"def f({parameters}):\n for i in range(len(x0)):{stores}"
    convert = kernel(define(tmp_path / "f.py", text))
    floats = [-0.0, 1 / 3, -2.5, 6e-8, 1e-40, 2049, 65520, 1e30, -math.inf, math.nan]
    integers = [0, 1, -1, 127, 255, 2049, -(2**15), 2**24 + 1, 2**63 - 1, -(2**63)]
    sources = torch.tensor(floats, dtype=torch.float64), torch.tensor(integers)
    inputs = [sources["float" not in x].to(getattr(torch, x)) for x in _DTYPES]
    results = {}
    for target in "llvm", "opencl":
        results[target] = [x.new_zeros(len(inputs), len(x)) for x in inputs]
        convert(*inputs, *results[target], target=target)
    torch.testing.assert_close(results["opencl"], results["llvm"], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constants_divisions_and_subnormals_are_exact(dtype):
    @kernel(target="opencl")
    def exact(x, out):
        for i in range(len(x)):
            out[i, 0], out[i, 1] = x[i] * 1.2345678912345678, 0.7 / x[i]
            out[i, 2], out[i, 3] = math.sqrt(x[i]), math.copysign(math.inf, x[i])

    x = np.append(np.random.default_rng(0).random(999), np.finfo(dtype).tiny / 2).astype(dtype)
    assert_as_python(exact, x, np.zeros((1000, 4), dtype))


def test_a_constant_over_an_element():
    @kernel(target="opencl")
    def divide(k, out):
        for i in range(len(k)):
            out[i] = 7 // k[i] + 7 % k[i]

    assert_as_python(divide, np.array([-3, -1, 2]), np.zeros(3, int))


def test_inputs_that_start_at_one_address_and_empty_ones():
    @kernel(target="opencl")
    def join(a, b, c, out):
        for i in range(len(a)):
            out[i] = a[i] + b[0] + len(c)

    x, out = np.arange(1.0, 5000), np.zeros(4999)
    x.flags.writeable = False
    join(x, x[:1], x[:0], out)
    np.testing.assert_array_equal(out, x + 1)


def test_threads_share_a_kernel_and_a_new_one_comes_from_the_cache(monkeypatch):
    kernel(axpy, target="opencl")(np.ones(1), np.ones(1))
    monkeypatch.delattr(_variant, "build_apart")
    shared, outs = kernel(axpy, target="opencl"), np.zeros((64, 999))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: shared(np.ones(999), outs[n], float(n)), range(64)))
    assert (outs == np.arange(64)[:, None]).all()


SERVER = """
import os, signal, sys
sys.modules["torch"] = None
import numpy as np
import tvm_bridge

loaded, out = tvm_bridge.load(sys.argv[1]), np.ones(3, np.float32)
loaded(np.float32([1, 2, 3]), out)
print(out, "pyopencl" in sys.modules, flush=True)
if os.fork():
    os.wait()
else:
    signal.alarm(20)
    loaded(out.copy(), out)
"""


@pytest.mark.slow
def test_a_saved_kernel_runs_without_torch_and_refuses_a_fork(tmp_path):
    kernel(axpy, target="opencl").save(tmp_path / "axpy.so")
    command = [sys.executable, "-c", SERVER, tmp_path / "axpy.so"]
    root = Path(tvm_bridge.__file__).parents[1]
    environment = os.environ | {"PATH": ""}
    result = subprocess.run(
        command, cwd=root, env=environment, capture_output=True, text=True, check=True
    )
    assert result.stdout == "[3. 5. 7.] True\n"
    assert "OpenCL cannot run in a fork" in result.stderr


def test_saving_needs_no_device_but_a_call_does(pretend, tmp_path, monkeypatch):
    pretend()
    kernel(axpy).save(tmp_path / "axpy.so", {"kind": "opencl"})
    loaded, args = tvm_bridge.load(tmp_path / "axpy.so"), np.ones((2, 3), np.float32)
    with pytest.raises(RuntimeError, match="compiled for OpenCL, but no driver offers a device"):
        loaded(*args)
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    with pytest.raises(RuntimeError, match=r"needs pyopencl.*\[opencl\]"):
        loaded(*args)
    assert not _opencl.has_gpu()


def test_a_device_that_lacks_something_is_an_error(pretend):
    pretend({"extensions": "", "name": "Small"})
    with pytest.raises(RuntimeError, match=r"axpy needs float64 .* device Small lacks"):
        kernel(axpy)(*np.ones((2, 3)), target="opencl")
    pretend({"single_fp_config": 0})
    with pytest.raises(RuntimeError, match="needs subnormal float32 numbers and correctly rounded"):
        kernel(axpy)(*np.ones((2, 3), np.float32), target="opencl")


def test_float32_alone_needs_no_float64():
    source = kernel(axpy).source(*np.ones((2, 3), np.float32), target="opencl")
    assert "__kernel" in source
    assert "double" not in source


def test_a_block_too_large_for_the_device_is_an_error(monkeypatch):
    monkeypatch.setattr(_opencl._pyopencl().Kernel, "get_work_group_info", lambda *_: 64)
    with pytest.raises(RuntimeError, match=r"work-groups of 256 threads, but .* allows it 64"):
        kernel(axpy)(*np.ones((2, 3)), target="opencl")


def test_auto_takes_only_a_gpu_that_lacks_nothing(pretend, monkeypatch):
    monkeypatch.setattr(tvm, "cuda", lambda: types.SimpleNamespace(exist=False))
    kinds, call = _opencl._pyopencl().device_type, kernel(axpy)._describe(list(np.ones((2, 3))), {})
    cpu, gpu, both = ({"type": x} for x in (kinds.CPU, kinds.GPU, kinds.CPU | kinds.GPU))
    for devices, kind in [
        ([], "llvm"),
        ([cpu, both], "llvm"),
        ([gpu | {"extensions": ""}], "llvm"),
        ([cpu, gpu], "opencl"),
    ]:
        pretend(*devices)
        assert _targets.resolve_kernel_target("auto").kind.name == kind
        assert _targets.kind_for("axpy", call, "auto") == kind
        assert _targets.kind_for("axpy", call, None) == "llvm"

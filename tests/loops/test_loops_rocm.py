"""ROCm as a target: real code objects, and launches into a stand-in for HIP. No GPU runs them."""

import base64
import contextlib
import ctypes
import os
import struct
import types
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm

import tvm_bridge
from examples import python_kernels as examples
from tests.support.loop_kernels import suppress_in_order, variant_of
from tvm_bridge import kernel
from tvm_bridge.loops.vendors import _rocm, _targets

pytestmark = pytest.mark.skipif(
    "ROCM_PATH" not in os.environ and not Path("/opt/rocm").exists(),
    reason="needs ROCm's clang and device libraries",
)

# As ELF headers number them.
SHARED_OBJECT, AMD_GPU, PROCESSORS = 3, 224, {"gfx942": 0x4C, "gfx1100": 0x41}
STREAM = 0x5000


def axpy(x, out, a=2.0):
    for i in range(len(out)):
        out[i] += a * x[i]


def floats(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("compiled", "args", "architecture"),
    [
        (suppress_in_order, (floats(4, 4), 0.5, floats(4, dtype=torch.bool)), "gfx942"),
        (examples.softmax, (floats(3, 3), floats(3, 3)), "gfx942"),
        (examples.segment_sums, (floats(3, 3), floats(3).long(), floats(3, 3)), "gfx942"),
        (examples.stencil, (floats(3, 3, 3).double(), 1.0, 1.0, floats(3, 3, 3)), "gfx942"),
        (
            examples.scaled_silu_add,
            (floats(4).half(), floats(4).bfloat16(), 1.0, floats(4).half()),
            "gfx1100",
        ),
    ],
)
def test_save_makes_a_code_object(compiled, args, architecture, tmp_path):
    compiled.save(tmp_path / "f.so", {"kind": "rocm", "mcpu": architecture}, *args)
    loaded = tvm_bridge.load(tmp_path / "f.so")
    code = loaded._compiled.code
    image = base64.b64decode(code.code_object)
    assert struct.unpack_from("<4s12xHH28xB", image) == (
        b"\x7fELF",
        SHARED_OBJECT,
        AMD_GPU,
        PROCESSORS[architecture],
    )
    assert code.signatures
    assert all(f"{name}.kd".encode() in image for name in code.signatures)
    assert code.source == compiled.source(*args, target="opencl")
    with pytest.raises(ValueError, match=rf"compiled for ROCm \({architecture}\), so it takes"):
        loaded(*args)


def test_what_keeps_it_from_compiling(tmp_path, monkeypatch):
    path = tmp_path / "f.so"
    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.raises(RuntimeError, match=r"the target is ROCm, but .* Name it"):
        kernel(axpy).save(path, "rocm")
    with pytest.raises(RuntimeError, match="cannot compile for gfx1:"):
        kernel(axpy).save(path, {"kind": "rocm", "mcpu": "gfx1"})
    for name in "ROCM_PATH", "PATH":
        monkeypatch.setenv(name, str(tmp_path))
    with pytest.raises(RuntimeError, match="compiling for ROCm needs clang"):
        kernel(axpy).save(path, {"kind": "rocm", "mcpu": "gfx942"})


@pytest.fixture
def hip(monkeypatch):
    """PyTorch as if for ROCm, and functions with HIP's signatures that note what they get."""
    hip = types.SimpleNamespace(images=[], names=[], launches=[], status=0, read=None)
    hip.properties = types.SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-")

    @CFUNCTYPE(c_int, POINTER(c_void_p), c_char_p)
    def load(module, image):
        hip.images.append(image[:4])
        return 0

    @CFUNCTYPE(c_int, POINTER(c_void_p), c_void_p, c_char_p)
    def find(function, module, name):
        hip.names.append(name.decode())
        function[0] = len(hip.names)
        return 0

    @CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
    def launch(function, *rest):
        *sizes, stream, parameters, extra = rest
        name = hip.names[function - 1]
        hip.launches.append((name, sizes, stream, extra, hip.read(name, parameters)))
        return hip.status

    runtime = types.SimpleNamespace(
        hipModuleLoadData=load,
        hipModuleGetFunction=find,
        hipModuleLaunchKernel=launch,
        hipGetErrorString=lambda status: b"out of resources",
    )
    stream = types.SimpleNamespace(cuda_stream=STREAM)
    monkeypatch.setattr(_rocm, "_runtime", lambda: runtime)
    monkeypatch.setattr(tvm, "cuda", lambda: types.SimpleNamespace(exist=False))
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: hip.properties)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: stream)
    return hip


def test_tensors_of_a_rocm_build_reach_hip(hip):
    compiled, (x, out) = kernel(axpy), np.ones((2, 5000), np.float32)
    variant, call = variant_of(compiled, x, out), compiled._describe((x, out, 0.375), {})
    call.device = "cuda", 0

    def read(name, parameters):
        signature = variant.compiled["rocm", call.device].code.signatures[name]
        dtypes = (np.dtype(each.replace("pointer", "uint64")) for each in signature)
        return {
            np.frombuffer(ctypes.string_at(parameters[n], dtype.itemsize), dtype).item()
            for n, dtype in enumerate(dtypes)
        }

    hip.read = read
    compiled._run(variant, call)
    ((name, sizes, stream, extra, values),) = hip.launches
    assert (name, stream, extra) == ("python_kernel_fast_kernel", STREAM, None)
    assert sizes == [5, 1, 1, 256, 1, 1, 0]
    assert values >= {x.ctypes.data, out.ctypes.data, 0.375, 5000}
    assert _targets.amd_architecture(_targets.resolve_kernel_target("auto")) == "gfx942"

    hip.status = 701
    with pytest.raises(RuntimeError, match="hipModuleLaunchKernel failed: out of resources"):
        compiled._run(variant, call)
    assert hip.images == [b"\x7fELF"]

    for_gfx942 = variant.compiled["rocm", call.device]
    hip.properties.gcnArchName, call.device = "gfx90a", ("cuda", 1)
    with pytest.raises(RuntimeError, match="compiled for gfx942, but GPU 1 is gfx90a"):
        for_gfx942.run(call)

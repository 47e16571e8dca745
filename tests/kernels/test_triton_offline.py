"""The real Triton kernels with no GPU: run in the interpreter, and compiled for each target."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx

from torch_kernels import _gpu
from torch_kernels.ops.gemm._product import describe_product
from torch_kernels.triton._attention_tiles import choose_configs
from torch_kernels.triton._gemm_tiles import list_configs

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from torch_kernels.triton import _attention, _gemm, _launch  # noqa: E402

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_the_kernels_pass_their_tests_in_the_interpreter(arch):
    tests = [
        "ops/test_values.py::test_value",
        "ops/test_autograd.py::test_our_gradients",
        "ops/test_autograd.py::test_float32_gradients",
        "ops/test_backends.py",
        "kernels/test_triton_gemm.py",
        "ops/test_attention.py",
    ]
    selection = (
        "interpreter or (cpu and (gemm_triton- or flash_attention_triton-) and not bfloat16)"
    )
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", selection, *tests],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "1", "TORCH_KERNELS_ARCH": arch},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 150


class DriverOf:
    """Enough of a Triton driver to compile for a GPU that is not there."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return f"sm_{self.arch}"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def pretend(arch, monkeypatch):
    gpu = _gpu.Gpu("pretended", arch, 100)
    monkeypatch.setattr(triton.runtime.driver, "_active", DriverOf(arch))
    monkeypatch.setattr(_gpu, "describe", lambda device: gpu)
    return gpu


@pytest.fixture(params=SHARED_BYTES, ids=lambda arch: f"sm_{arch}")
def gpu(request, monkeypatch):
    return pretend(request.param, monkeypatch)


@pytest.fixture
def compiled(gpu, monkeypatch):
    """Turns launches into compilations, and lists their PTX."""
    listings = []

    def compile_only(kernel, device, programs, *args, **options):
        args = _launch._with_descriptors(args)
        binary = kernel.warmup(*args, grid=(programs,), OVERLAP=gpu.arch == 90, **options)
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_BYTES[gpu.arch], (kernel, options)
        listings.append(binary.asm["ptx"])

    monkeypatch.setattr(_launch, "_run", compile_only)
    return listings


def assert_on_tensor_cores(listings, gpu):
    wanted = ("wgmma", "cp.async.bulk.tensor") if gpu.arch == 90 else ("mma.sync", "cp.async.cg")
    assert listings
    assert all(instruction in ptx for ptx in listings for instruction in wanted)


@pytest.mark.parametrize(
    ("c_dtype", "out_dtype"),
    [(None, None), (torch.bfloat16, None), (torch.float32, None), (torch.float32, torch.bfloat16)],
    ids=str,
)
def test_the_half_precision_gemm_compiles(c_dtype, out_dtype, gpu, compiled):
    x = torch.empty(512, 512, dtype=torch.bfloat16)
    product = describe_product(x, x.T, c_dtype and x.to(c_dtype), 1.0, 1.0, out_dtype)
    for config in list_configs(x.dtype, gpu):
        _gemm.launch_gemm(product, config)
    assert_on_tensor_cores(compiled, gpu)


def test_the_float32_gemm_compiles_without_tf32(gpu, compiled):
    x = torch.empty(512, 512)
    for config in list_configs(x.dtype, gpu):
        _gemm.launch_gemm(describe_product(x, x, None, 1.0, 1.0, None), config)
    assert compiled
    assert all("fma.rn.f32" in ptx and "tf32" not in ptx for ptx in compiled)


def launch_attention(x, configs):
    problem = _attention.Attention(x, x, x, 0.1, True)
    out, grad_k = torch.empty_like(x), torch.empty_like(x)
    statistics = [x.new_empty(x.shape[:3], dtype=torch.float32) for _ in range(2)]
    _attention.launch_forward(problem, out, statistics[0], configs[0])
    _attention.launch_query_gradient(problem, x, x, out, statistics, configs[1])
    _attention.launch_key_value_gradients(problem, x, grad_k, out, statistics, configs[2])
    return out


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_attention_compiles(head_size, gpu, compiled):
    x = torch.empty(2, 2, 512, head_size, dtype=torch.bfloat16)
    launch_attention(x, choose_configs(head_size, 4096, gpu))
    assert_on_tensor_cores(compiled, gpu)


def test_a_traced_launch_keeps_its_descriptors_and_writes_only_its_outputs(monkeypatch):
    configs = choose_configs(64, 512, pretend(90, monkeypatch))
    monkeypatch.setattr("torch.utils._triton.has_triton_tensor_descriptor_host_tma", lambda: True)
    functional = dispatch_functionalize(
        lambda x: launch_attention(x, configs), FunctionalTensorMode()
    )
    traced = make_fx(functional, tracing_mode="fake")(torch.empty(2, 2, 512, 64).bfloat16())
    launches = [node.kwargs for node in traced.graph.nodes if "kernel_idx" in node.kwargs]
    assert list(launches[0]["tma_descriptor_metadata"]) == ["q", "k", "v", "out"]
    written = [sorted(launch["tensors_to_clone"]) for launch in launches]
    assert written == [["log_sums", "out"], ["dq", "row_dots"], ["dk", "dv"]]

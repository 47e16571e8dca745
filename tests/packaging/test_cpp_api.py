"""The installed C++ headers, as a program uses them."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import torch_kernels
from tests.support.toolchain import (
    ROOT,
    core_flags,
    cublaslt_environment,
    cuda_include_flags,
    cuda_runtime_flags,
    cuda_toolkit,
    run,
)

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/cpp/gemm_benchmark.cpp"
HOST_CASES = ROOT / "tests/native/cpp_api_host.cpp"
GPU_CASES = ROOT / "tests/native/cpp_api_gpu.cpp"
PLANNER_CASES = ROOT / "tests/native/block_size_planner.cpp"
HEADERS = Path(torch_kernels.include_dir(), "torch_kernels")
CXX = ["c++", "-std=c++17", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
NO_GPU = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def build(source, tmp_path_factory, *extra):
    program = tmp_path_factory.mktemp("cpp") / source.stem
    run(*CXX, "-O1", source, *extra, *core_flags(), *cuda_runtime_flags(), "-o", program)
    return program


def cases_of(source):
    return re.findall(r"\bCASE\((\w+)\)", source.read_text())


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return build(EXAMPLE, tmp_path_factory)


@pytest.fixture(scope="module")
def host_cases(tmp_path_factory):
    return build(HOST_CASES, tmp_path_factory)


@pytest.fixture(scope="module")
def gpu_cases(tmp_path_factory):
    return build(GPU_CASES, tmp_path_factory)


@pytest.fixture(scope="module")
def planner_cases(tmp_path_factory):
    sources = sorted(ROOT.glob("csrc/kernels/gemm/plan/*.cpp"))
    return build(
        PLANNER_CASES, tmp_path_factory, f"-I{ROOT / 'csrc'}", "-DTK_WITH_CUDA=0", *sources
    )


@pytest.mark.parametrize("header", ["error.h", "launch.h", "verify.h", "benchmark.h"])
def test_header_stands_alone_without_warnings(header):
    strict = [
        "-Wshadow",
        "-Wconversion",
        "-Wsign-conversion",
        "-Wdouble-promotion",
        "-Wold-style-cast",
    ]
    includes = [f"-I{HEADERS.parent}", *cuda_include_flags()]
    source = f"#include <torch_kernels/{header}>"
    run(*CXX, *strict, *includes, "-fsyntax-only", "-xc++", "-", input=source)


def test_headers_compile_as_cuda_without_warnings(tmp_path):
    strict = ["-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror"]
    options = ["-std=c++17", "--default-stream=per-thread", f"-I{HEADERS.parent}"]
    run(cuda_toolkit().nvcc, *strict, *options, "-x", "cu", "-c", EXAMPLE, "-o", tmp_path / "a.o")


def test_headers_use_only_the_public_c_api():
    called = {
        name
        for header in HEADERS.rglob("*.h")
        for name in re.findall(r"\b(tk_\w+)\(", header.read_text())
    }
    assert "tk_gemm_with_options" in called
    assert not [name for name in called if name.startswith("tk_private_")]


@pytest.mark.parametrize("case", cases_of(HOST_CASES))
def test_without_a_gpu(host_cases, case):
    assert run(host_cases, case, env=NO_GPU) == "passed\n"


@pytest.mark.parametrize("case", cases_of(PLANNER_CASES))
def test_planning_for_a_block_size(planner_cases, case):
    assert run(planner_cases, case) == "passed\n"


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=pytest.mark.hopper if "wgmma" in case else pytest.mark.gpu)
        for case in cases_of(GPU_CASES)
    ],
)
def test_on_a_gpu(gpu_cases, case):
    assert run(gpu_cases, case, env=cublaslt_environment(), timeout=120) == "passed\n"


def test_the_gpu_cases_build_and_fail_without_a_gpu(gpu_cases):
    result = subprocess.run([gpu_cases, "gelu"], env=NO_GPU, capture_output=True, check=False)
    assert result.returncode == 1
    assert b"cudaStreamCreateWithFlags" in result.stderr


def test_example_says_why_it_cannot_run(example):
    result = subprocess.run([example], env=NO_GPU, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(
        r"torch_kernels: .*(driver|CUDA_VISIBLE_DEVICES|CPU-only).*\n", result.stderr
    )


@pytest.mark.hopper
def test_example_is_right_and_prints_the_benchmarks(example):
    output = run(example, env=cublaslt_environment(), timeout=120)
    print(output)
    verified = re.findall(r"^(\w+) is right$", output, re.MULTILINE)
    assert verified == ["gemm_wgmma", "gemm_cublas", "LaunchGeluKernel"]
    shares = [float(share) for share in re.findall(r"([\d.]+)% of peak", output)]
    assert len(shares) == 3
    assert all(20 < share < 100 for share in shares)


def test_the_manual_lists_the_block_sizes_that_are_built():
    tiles = (ROOT / "csrc/kernels/gemm/plan/tiles.h").read_text()
    sizes = re.findall(r"\{Kind::\w+, +(\d+), +(\d+),.*(?:kPlain|kEitherWay)", tiles)
    built = {f"{m}x{n}x64" for m, n in sizes}
    assert set(re.findall(r"`(\d+x\d+x\d+)`", (ROOT / "docs/cpp.md").read_text())) == built

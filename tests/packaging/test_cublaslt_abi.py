"""Our declarations of cuBLASLt, against NVIDIA's header."""

import re

import pytest

from tests.support.toolchain import ROOT, cuda_include_flags, find_in_nvidia_wheels, run

ASSERTIONS = ROOT / "tests/native/cublaslt_abi.cpp"


def test_declarations_match_the_real_header():
    header = find_in_nvidia_wheels("include/cublasLt.h")
    if header is None:
        pytest.skip("cublasLt.h comes with a CUDA build of torch, and this is not one")
    includes = [f"-I{ROOT / 'csrc'}", *cuda_include_flags(), f"-isystem{header.parent}"]
    run("c++", "-std=c++17", "-fsyntax-only", *includes, ASSERTIONS)


def test_every_declaration_is_checked():
    declarations = (ROOT / "csrc/kernels/gemm/vendor/cublaslt_abi.h").read_text()
    assertions = ASSERTIONS.read_text()
    values = re.findall(r"\b(k[A-Z]\w*) =", declarations)
    functions = re.findall(r"using (\w+) =", declarations)
    assert sorted(values) == sorted(re.findall(r"^VALUE\(\w+::(\w+),", assertions, re.MULTILINE))
    assert functions == re.findall(r"^FUNCTION\((\w+)\)", assertions, re.MULTILINE)

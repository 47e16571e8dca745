"""The installed header and library, as a C program uses them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import torch_kernels
from tests.support.toolchain import ROOT, core_flags, cublaslt_environment, cuda_runtime_flags, run
from torch_kernels import _native

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")


def build_c99(source, folder, *flags):
    program = folder / source.stem
    strict = ["-std=c99", "-pedantic-errors", "-Wall", "-Wextra", "-Werror"]
    run("cc", *strict, source, *core_flags(), *flags, "-o", program)
    return program


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    source = ROOT / "examples/c/gemm_gelu.c"
    return build_c99(source, tmp_path_factory.mktemp("c"), *cuda_runtime_flags())


def test_bad_argument_gives_a_status_and_a_message(tmp_path):
    status, message = run(build_c99(ROOT / "tests/native/bad_argument.c", tmp_path)).splitlines()
    assert status == "invalid"
    assert message.startswith("gemm: b has shape [4, 5]")


def test_example_says_why_it_cannot_run(example):
    reason = _native.cuda_unavailable_reason()
    if reason is None:
        pytest.skip("it can run here")
    result = subprocess.run([example], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (1, f"torch_kernels: {reason}\n")


@pytest.mark.gpu
def test_example_is_right(example):
    # Without our Hopper kernel it needs cuBLASLt.
    assert run(example, env=cublaslt_environment()).endswith("27200 of 27200 results are right\n")


@linux_only
def test_core_exports_only_the_header_and_private_hooks():
    header = Path(torch_kernels.include_dir(), "torch_kernels/c_api.h").read_text()
    symbols = run("nm", "-D", "--defined-only", torch_kernels.core_library_path())
    exported = {line.split()[-1] for line in symbols.splitlines()}
    public = {name for name in exported if not name.startswith("tk_private_")}
    assert public == set(re.findall(r"^TK_API .*?\b(tk_\w+)\(", header, re.MULTILINE))


@linux_only
def test_libraries_need_no_cuda_torch_or_python_to_load():
    core, binding = torch_kernels.core_library_path(), torch_kernels.library_path()
    for library in (core, binding, torch_kernels.dlpack.__file__):
        needed = set(re.findall(r"\(NEEDED\).*\[(.+?)\.so", run("readelf", "-d", library)))
        system = {"libc", "libm", "libdl", "librt", "libpthread", "libstdc++", "libgcc_s"}
        others = {name for name in needed - system if not name.startswith("ld-linux")}
        assert others == (set() if library == core else {"libtorch_kernels"})

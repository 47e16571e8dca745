"""Compilers and CUDA headers for the tests that build C and C++."""

import functools
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import torch_kernels
from build_support import cuda

ROOT = Path(__file__).resolve().parents[2]


def run(*command, **options):
    """Returns the command's output, or fails the test with it."""
    if shutil.which(command[0]) is None:
        pytest.skip(f"{command[0]} is not installed")
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


@functools.cache
def cuda_toolkit():
    """The system's toolkit, or the one that a build in this checkout took from NVIDIA's wheel."""
    nvcc = cuda.system_nvcc() or next(ROOT.glob("build/third_party/*/bin/nvcc"), None)
    if nvcc is None:
        # CI sets it, and must not pass without building the examples.
        assert os.environ.get("FORCE_CUDA") != "1", "FORCE_CUDA=1, but there is no CUDA toolkit"
        pytest.skip("no CUDA toolkit")
    return cuda.toolkit_of(nvcc)


def cuda_include_flags():
    return [f"-isystem{directory}" for directory in cuda_toolkit().include_dirs]


def cuda_runtime_flags():
    """For a host compiler that compiles and links a program that calls the CUDA runtime."""
    search = [f"-L{directory}" for directory in cuda_toolkit().library_dirs]
    return [*cuda_include_flags(), *search, "-lcudart_static", "-ldl", "-lrt", "-lm", "-pthread"]


def core_flags():
    """The same for a program that uses the installed headers and library."""
    library = Path(torch_kernels.core_library_path())
    return [f"-I{torch_kernels.include_dir()}", library, f"-Wl,-rpath,{library.parent}"]


def find_in_nvidia_wheels(pattern):
    """A file of the CUDA libraries that come with torch, or None."""
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    return next((path for folder in folders for path in Path(folder).glob(f"*/{pattern}")), None)


def cublaslt_environment():
    """Lets a program find the cuBLASLt of NVIDIA's wheel, which a checkout does not lie beside."""
    cublaslt = find_in_nvidia_wheels("lib/libcublasLt.so.*")
    folders = [cublaslt and str(cublaslt.parent), os.environ.get("LD_LIBRARY_PATH")]
    return {**os.environ, "LD_LIBRARY_PATH": ":".join(filter(None, folders))}


def _onnxruntime_root():
    """No wheel has ONNX Runtime's headers."""
    if "ONNXRUNTIME_ROOT" not in os.environ:
        pytest.skip("set ONNXRUNTIME_ROOT to a folder with ONNX Runtime's include/")
    return os.environ["ONNXRUNTIME_ROOT"]


def onnxruntime_include_flags():
    root = Path(_onnxruntime_root(), "include")
    folders = [root, root / "onnxruntime", *(x.parent for x in root.rglob("onnxruntime_c_api.h"))]
    return [f"-isystem{folder}" for folder in folders]


def onnxruntime_library():
    """The C library of the installed wheel."""
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    (library,) = package.glob("capi/libonnxruntime.so.*")
    return library


def lay_out_onnxruntime(folder):
    """As in ONNX Runtime's release archives."""
    header = next(Path(_onnxruntime_root(), "include").rglob("onnxruntime_c_api.h"))
    (folder / "lib").mkdir(parents=True)
    (folder / "include").symlink_to(header.parent)
    for name in "libonnxruntime.so", "libonnxruntime.so.1":
        (folder / "lib" / name).symlink_to(onnxruntime_library())


def build_with_onnxruntime(source, folder):
    """Links a program with the wheel's library, and returns its path."""
    program, link = folder / source.stem, folder / "libonnxruntime.so.1"
    link.symlink_to(onnxruntime_library())
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", *onnxruntime_include_flags()]
    run("c++", *flags, source, "-o", program, link, f"-Wl,-rpath,{folder}")
    return program

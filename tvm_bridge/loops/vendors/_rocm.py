"""Compiles device code for an AMD GPU, and launches it through the HIP runtime that PyTorch uses.

The launches have been tested against a stand-in for that runtime, and never on a GPU.
"""

import base64
import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_bridge.loops._arguments import CPU, Array, Call
from tvm_bridge.loops.vendors._code import DeviceCode

# Clang's OpenCL keeps subnormal numbers, but divides inexactly unless told.
_OPTIONS = "-x", "cl", "-cl-std=CL1.2", "-cl-fp32-correctly-rounded-divide-sqrt", "-O3", "-w"


def compile_source(source: str, architecture: str) -> str:
    """The code object, in Base64."""
    root = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    folders = root / "llvm/bin", root / "bin", os.environ.get("PATH", "")
    clang = shutil.which("clang", path=os.pathsep.join(map(str, folders)))
    if clang is None:
        raise RuntimeError(f"compiling for ROCm needs clang, which is not in {root} or on PATH")
    command = [clang, *_OPTIONS, "--target=amdgcn-amd-amdhsa", f"-mcpu={architecture}"]
    libraries = root / "amdgcn/bitcode", root / "lib/amdgcn/bitcode"
    command += [f"--rocm-device-lib-path={each}" for each in libraries if each.is_dir()][:1]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernels.hsaco")
        command += ["-", "-o", str(output)]
        result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"{clang} cannot compile for {architecture}:\n{result.stderr}")
        return base64.b64encode(output.read_bytes()).decode()


def torch_is_for_rocm() -> bool:
    """Such a build calls AMD's GPUs "cuda"."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.version.hip)


def gpu_architecture(index: int | None = None) -> str | None:
    """That of an AMD GPU, by default the current one, if PyTorch is imported and has any."""
    if not torch_is_for_rocm() or not sys.modules["torch"].cuda.is_available():
        return None
    name: str = sys.modules["torch"].cuda.get_device_properties(index).gcnArchName
    return name.partition(":")[0]


@functools.cache
def _runtime() -> Any:
    """Symbols are found in what this library links, which may be a copy in PyTorch's wheel."""
    folder = Path(str(sys.modules["torch"].__file__)).parent
    return ctypes.CDLL(str(folder / "lib/libtorch_hip.so"))


def _hip(function: str, *arguments: Any) -> None:
    if status := getattr(_runtime(), function)(*arguments):
        describe = _runtime().hipGetErrorString
        describe.restype = ctypes.c_char_p
        raise RuntimeError(f"{function} failed: {describe(status).decode()}")


class RocmRunner:
    """Its modules are never unloaded, as a stream or a graph may still hold their kernels."""

    def __init__(self, name: str, code: DeviceCode) -> None:
        self._name, self._code = name, code
        self._image = base64.b64decode(code.code_object)
        self._functions: dict[int, dict[str, ctypes.c_void_p]] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def running(
        self, call: Call, read: Sequence[Array], written: Sequence[Array]
    ) -> Iterator[None]:
        if call.device == CPU or not torch_is_for_rocm():
            raise ValueError(
                f"{self._name} is compiled for ROCm ({self._code.architecture}), so it takes "
                "tensors that a ROCm build of PyTorch has on a GPU"
            )
        cuda, index = sys.modules["torch"].cuda, call.device[1]
        with cuda.device(index):
            with self._lock:
                if index not in self._functions:
                    self._functions[index] = self._load(index)
            stream = ctypes.c_void_p(cuda.current_stream(index).cuda_stream)
            with self._code.launched_by(functools.partial(_launch, self._functions[index], stream)):
                yield

    def _load(self, index: int) -> dict[str, ctypes.c_void_p]:
        if (found := gpu_architecture(index)) != self._code.architecture:
            raise RuntimeError(
                f"{self._name} was compiled for {self._code.architecture}, but GPU {index} "
                f"is {found}"
            )
        module = ctypes.c_void_p()
        _hip("hipModuleLoadData", ctypes.byref(module), self._image)
        functions = {name: ctypes.c_void_p() for name in self._code.signatures}
        for name, function in functions.items():
            _hip("hipModuleGetFunction", ctypes.byref(function), module, name.encode())
        return functions


def _launch(
    functions: dict[str, ctypes.c_void_p],
    stream: ctypes.c_void_p,
    name: str,
    blocks: int,
    threads: int,
    values: Sequence[Any],
) -> None:
    cells = [np.array(x, np.uint64 if type(x) is int else None) for x in values]
    addresses = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
    sizes = map(ctypes.c_uint, (blocks, 1, 1, threads, 1, 1, 0))  # The last is of shared memory.
    _hip("hipModuleLaunchKernel", functions[name], *sizes, stream, addresses, None)

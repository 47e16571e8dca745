"""Completes the targets that users name. Imports no torch."""

import contextlib
import os
import platform
import sys
import threading
from collections.abc import Iterator
from typing import Any, TypeAlias

import tvm
from tvm.target import Target, codegen

from tvm_bridge.runtime._machine import Machine, gpu_architecture

TargetLike: TypeAlias = str | dict[str, Any] | Target

# True of every CUDA GPU. TVM's schedules read them, and a bare target lacks some.
_CUDA_LIMITS = {
    "max_threads_per_block": 1024,
    "max_shared_memory_per_block": 48 * 1024,
    "thread_warp_size": 32,
}

# TVM compiles with fast math, which only its nvcc mode can turn off.
EXACT_CUDA_MATH = {"TVM_CUDA_COMPILE_MODE": "nvcc", "TVM_CUDA_NVCC_NO_FAST_MATH": "1"}

# The vector extensions that LLVM and Linux call by the same names.
_X86_FEATURES = ("avx", "avx2", "f16c", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl")


def resolve_target(target: TargetLike = "auto") -> Target:
    """A complete target.

    "cuda" is the current GPU, "llvm" this CPU with all its features, and "auto" the first of those
    that exists. A dict or a `Target` keeps what it states, so `{"kind": "llvm"}` is any CPU.
    """
    if isinstance(target, str):
        target = _named(target)
    options = dict(target.export() if isinstance(target, Target) else target)
    kind = options.get("kind")
    if kind == "llvm":
        return Target({"num-cores": os.cpu_count() or 1} | options)
    if kind != "cuda":
        raise ValueError(f'the target\'s kind is {kind!r}, but must be "llvm" or "cuda"')
    if "arch" not in options:
        options["arch"] = _current_gpu()
    return Target(_CUDA_LIMITS | {"host": {"kind": "llvm"}} | options)


def machine_for(target: Target) -> Machine:
    is_cuda = target.kind.name == "cuda"
    host = target if target.kind.name == "llvm" else target.host
    triple = host.attrs.get("mtriple", codegen.llvm_get_system_triple())
    is_native = triple == codegen.llvm_get_system_triple()
    processor = platform.machine() if is_native else triple.partition("-")[0]
    features = [name for name in _X86_FEATURES if codegen.target_has_features(name, host)]
    gpu = str(target.attrs["arch"]) if is_cuda else None
    return Machine(processor, features, gpu)


def _named(name: str) -> dict[str, Any] | Target:
    if name == "auto":
        name = "cuda" if tvm.cuda().exist else "llvm"
    if name == "cuda":
        return {"kind": "cuda"}
    if name == "llvm":
        cpu, triple = codegen.llvm_get_system_cpu(), codegen.llvm_get_system_triple()
        return {"kind": "llvm", "mcpu": str(cpu), "mtriple": str(triple)}
    return Target(name)


def _current_gpu() -> str:
    if not tvm.cuda().exist:
        raise RuntimeError(
            "the target is CUDA, but TVM finds no GPU to take the architecture from. To compile "
            'for another machine, name it: target={"kind": "cuda", "arch": "sm_90"}.'
        )
    torch = sys.modules.get("torch")
    index = torch.cuda.current_device() if torch and torch.cuda.is_available() else 0
    return gpu_architecture(index)


class _ExactCudaMath:
    """Adds `EXACT_CUDA_MATH` to the environment, in which users' settings stay.

    The settings are the process's, so they last until the last thread has compiled.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._added: set[str] = set()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._added = EXACT_CUDA_MATH.keys() - os.environ.keys()
                os.environ.update({name: EXACT_CUDA_MATH[name] for name in self._added})
            self._users += 1
        try:
            yield
        except RuntimeError as error:
            if "No such file or directory: 'nvcc'" not in str(error):
                raise
            raise RuntimeError("compiling for a GPU needs nvcc, which is not on PATH") from error
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    for name in self._added:
                        os.environ.pop(name, None)


exact_cuda_math = _ExactCudaMath()

"""Completes the targets that users name."""

import enum
import os
import platform
from typing import Any, TypeAlias

import torch
import tvm
from tvm.target import Target, codegen

from torch_kernels._gpu import HOPPER
from tvm_bridge._machine import Machine, compute_capability, gpu_architecture

TargetLike: TypeAlias = str | dict[str, Any] | Target

_OLDEST_GPU_WITH_KERNELS = 80

# True of every CUDA GPU. TVM's schedules read them, and a bare target lacks some.
_CUDA_LIMITS = {
    "max_threads_per_block": 1024,
    "max_shared_memory_per_block": 48 * 1024,
    "thread_warp_size": 32,
}

# The vector extensions that LLVM and Linux call by the same names.
_X86_FEATURES = ("avx", "avx2", "f16c", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl")


class Kernels(enum.IntEnum):
    """Which of our ops the library serves. Each level includes those before it."""

    NONE = 0
    ANY_GPU = 1
    HOPPER = 2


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


def kernels_of(target: Target) -> Kernels:
    arch = compute_capability(target.attrs["arch"]) if target.kind.name == "cuda" else 0
    if arch == HOPPER and os.environ.get("TORCH_KERNELS_ARCH", "") in ("", f"sm_{HOPPER}"):
        return Kernels.HOPPER
    return Kernels.ANY_GPU if arch >= _OLDEST_GPU_WITH_KERNELS else Kernels.NONE


def machine_for(target: Target, calls_our_kernels: bool) -> Machine:
    is_cuda = target.kind.name == "cuda"
    host = target.host if is_cuda else target
    triple = host.attrs.get("mtriple", codegen.llvm_get_system_triple())
    is_native = triple == codegen.llvm_get_system_triple()
    processor = platform.machine() if is_native else triple.partition("-")[0]
    features = [name for name in _X86_FEATURES if codegen.target_has_features(name, host)]
    gpu = str(target.attrs["arch"]) if is_cuda else None
    return Machine(processor, features, gpu, calls_our_kernels)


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
    return gpu_architecture(torch.cuda.current_device() if torch.cuda.is_available() else 0)

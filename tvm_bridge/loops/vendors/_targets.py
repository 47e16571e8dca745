"""The targets of kernels: those of models, and OpenCL and ROCm.

Both are of TVM's kind "opencl", as they share their source. ROCm's has its architecture as `model`.
"""

from typing import Any

import tvm
from tvm.target import Target

from tvm_bridge.loops._arguments import CPU, Call
from tvm_bridge.loops.vendors import _opencl, _rocm
from tvm_bridge.runtime._machine import gpu_architecture
from tvm_bridge.runtime._targets import TargetLike, resolve_target

_KINDS = "llvm", "cuda", "opencl", "rocm"
_CHOICES = "auto", *_KINDS


def resolve_kernel_target(target: TargetLike) -> Target:
    if isinstance(target, str) and target not in _KINDS:
        target = _best_kind() if target == "auto" else Target(target)
    options: dict[str, Any]
    if isinstance(target, str):
        options = {"kind": target}
    else:
        options = dict(target.export() if isinstance(target, Target) else target)
    if (kind := options.get("kind")) not in _KINDS:
        raise ValueError(f"the target's kind is {kind!r}, but must be one of {_KINDS}")
    if kind in ("llvm", "cuda"):
        return resolve_target(target)
    result = {"kind": "opencl", "host": options.get("host", {"kind": "llvm"})}
    if kind == "rocm":
        if not (architecture := options.get("mcpu") or _rocm.gpu_architecture()):
            raise RuntimeError(
                "the target is ROCm, but no imported PyTorch has an AMD GPU to take the "
                'architecture from. Name it: target={"kind": "rocm", "mcpu": "gfx942"}.'
            )
        result["model"] = architecture
    return Target(result)


def _best_kind() -> str:
    if tvm.cuda().exist:
        return "cuda"
    return "rocm" if _rocm.gpu_architecture() else "opencl" if _opencl.has_gpu() else "llvm"


def is_other_vendors(target: Target) -> bool:
    return bool(target.kind.name == "opencl")


def amd_architecture(target: Target) -> str | None:
    return str(target.attrs["model"]) if "model" in target.attrs else None


def check_choice(kernel: str, choice: object) -> None:
    if choice is not None and not (isinstance(choice, str) and choice in _CHOICES):
        raise ValueError(f"{kernel}: target is {choice!r}, but needs to be one of {_CHOICES}")


def kind_for(kernel: str, call: Call, choice: str | None) -> str:
    """What runs a call. Tensors on a GPU stay there."""
    own = "llvm" if call.device == CPU else "rocm" if _rocm.torch_is_for_rocm() else "cuda"
    check_choice(kernel, choice)
    if choice is None or choice == own:
        return own
    if choice == "auto":
        return "opencl" if own == "llvm" and _opencl.has_gpu() else own
    if (choice, own) != ("opencl", "llvm"):
        place = "the CPU" if own == "llvm" else f"a {own} GPU"
        raise ValueError(f"{kernel}: the target is {choice}, but the tensors are on {place}")
    return choice


def target_of(kind: str, call: Call) -> Target:
    if kind == "cuda":
        return resolve_target({"kind": kind, "arch": gpu_architecture(call.device[1])})
    if kind == "rocm":
        return resolve_kernel_target({"kind": kind, "mcpu": _rocm.gpu_architecture(call.device[1])})
    return resolve_kernel_target(kind)

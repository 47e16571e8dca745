"""What the `bench` command will race. Nothing here runs a kernel."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_kernels import _native
from torch_kernels.benchmark import workloads
from torch_kernels.benchmark._shapes import Shape
from torch_kernels.benchmark.workloads import Workload
from torch_kernels.ops.backends import why_unavailable

# The inputs and outputs, twice over, and then the check's copies.
_LEAST_COPIES = 4


@dataclass(frozen=True)
class OpPlan:
    """One op's races. With no `backends`, the op runs its reference."""

    op: str
    dtype: torch.dtype
    workloads: list[Workload]
    backends: list[str]
    unavailable: dict[str, str]


def plan_op(op: str, settings: dict[str, Any], shapes: Sequence[Shape], device: str) -> OpPlan:
    """`shapes`, if there are any, replace those of the settings."""
    prefix = "cpu_" if device == "cpu" else ""
    dtype = getattr(torch, settings[f"{prefix}dtype"])
    cases = [
        _workload(op, tuple(shape), settings) for shape in shapes or settings[f"{prefix}shapes"]
    ]
    for case in cases:
        _check_fits(case, dtype, device)
    reasons = {
        backend: _why_unavailable(backend, dtype, torch.device(device))
        for backend in settings.get("backends", cases[0].backends)
    }
    available = [backend for backend, reason in reasons.items() if reason is None]
    unavailable = {backend: reason for backend, reason in reasons.items() if reason is not None}
    return OpPlan(op, dtype, cases, available, unavailable)


def _workload(op: str, shape: Shape, settings: dict[str, Any]) -> Workload:
    if op == "gemm":
        return workloads.gemm(shape)
    if op == "linear":
        activation = None if settings["activation"] == "none" else settings["activation"]
        return workloads.linear(shape, bias=True, activation=activation)
    if op == "gelu":
        return workloads.gelu(shape)
    return workloads.flash_attention(
        shape, causal=settings["causal"], backward=settings["backward"]
    )


def _check_fits(workload: Workload, dtype: torch.dtype, device: str) -> None:
    if device == "cuda":
        memory = torch.cuda.get_device_properties().total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    needed = _LEAST_COPIES * workload.bytes_moved(dtype)
    if needed > memory:
        raise ValueError(
            f"{workload.name} {workload.label} needs at least {needed // 2**30} GiB to race, "
            f"but the device has {memory // 2**30} GiB of memory"
        )


def _why_unavailable(backend: str, dtype: torch.dtype, device: torch.device) -> str | None:
    if backend != "cuda":
        return why_unavailable(backend, dtype, device)
    # The elementwise kernels, which serve more GPUs and dtypes than any matrix backend.
    if device.type != "cuda":
        return "it needs a CUDA GPU"
    if torch.ops.Kernels._gelu_supported(torch.empty(8, dtype=dtype, device=device)):
        return None
    return _native.cuda_unavailable_reason() or "it needs a GPU of sm_80 or newer"

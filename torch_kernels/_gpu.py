"""What the kernels written in Python need to know about a GPU."""

import functools
import os
import re
from typing import NamedTuple

import torch

from torch_kernels import _native

HOPPER = 90


class Gpu(NamedTuple):
    """`arch` is 10 * major + minor, or what TORCH_KERNELS_ARCH forces."""

    name: str
    arch: int
    sm_count: int


# Triton's interpreter. With few SMs, each persistent program takes several tiles.
_INTERPRETER = Gpu("Triton's interpreter", HOPPER, 3)


def describe(device: torch.device) -> Gpu:
    """The GPU `device`; for the CPU, the one that Triton's interpreter stands in for."""
    if device.type != "cuda":
        return _as_forced(_INTERPRETER)
    return _describe_cuda(torch.cuda.current_device() if device.index is None else device.index)


def usable_sms(device: torch.device) -> int:
    """Those of the current stream, which in a green context are fewer than the GPU's."""
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        if count := _native.sm_count(stream.device_index, stream.cuda_stream):
            return count
    return describe(device).sm_count


@functools.cache
def _describe_cuda(index: int) -> Gpu:
    gpu = torch.cuda.get_device_properties(index)
    return _as_forced(Gpu(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count))


def _as_forced(gpu: Gpu) -> Gpu:
    forced = os.environ.get("TORCH_KERNELS_ARCH")
    if not forced:
        return gpu
    match = re.fullmatch(r"sm_([0-9]{1,4})", forced)
    if not match or int(match[1]) > gpu.arch or int(match[1]) == HOPPER != gpu.arch:
        raise RuntimeError(
            f"TORCH_KERNELS_ARCH is '{forced}', but needs a value like sm_80 that this GPU "
            f"(sm_{gpu.arch}) can run"
        )
    return gpu._replace(arch=int(match[1]))

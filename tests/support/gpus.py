"""Why a test cannot run on this machine."""

import functools
import os

import torch

from torch_kernels import _native


@functools.cache
def why_no_gpu():
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA GPU"
    return _native.cuda_unavailable_reason()


@functools.cache
def why_no_hopper():
    if why_no_gpu():
        return why_no_gpu()
    if os.environ.get("TORCH_KERNELS_ARCH", "") not in ("", "sm_90"):
        return "TORCH_KERNELS_ARCH forces another GPU's choices"
    if torch.cuda.get_device_capability() != (9, 0):
        return f"{torch.cuda.get_device_name()} is not a Hopper GPU"
    return None

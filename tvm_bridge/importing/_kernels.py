"""Which of our kernels a target can run."""

import enum
import os

from tvm.target import Target

from torch_kernels._gpu import HOPPER
from tvm_bridge.runtime._machine import compute_capability

OLDEST_ARCH = 80


class Kernels(enum.IntEnum):
    """Which of our ops the library serves. Each level includes those before it."""

    NONE = 0
    ANY_GPU = 1
    HOPPER = 2


def kernels_of(target: Target) -> Kernels:
    arch = compute_capability(target.attrs["arch"]) if target.kind.name == "cuda" else 0
    if arch == HOPPER and os.environ.get("TORCH_KERNELS_ARCH", "") in ("", f"sm_{HOPPER}"):
        return Kernels.HOPPER
    return Kernels.ANY_GPU if arch >= OLDEST_ARCH else Kernels.NONE

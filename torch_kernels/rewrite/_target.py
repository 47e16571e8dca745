"""Where a rewritten graph is going to run, and so which of our kernels it can count on."""

import enum

import torch

from torch_kernels import _gpu, _native

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)

_OLDEST_ARCH = 80


class Kernels(enum.Enum):
    """The families of kernels, which differ in what they need."""

    MEMORY_BOUND = enum.auto()
    # Outside PyTorch, cuBLASLt takes the float32 ones.
    LINEAR = enum.auto()
    TENSOR_CORE = enum.auto()


class Target(enum.Enum):
    """Decides which calls are worth replacing."""

    # Each tensor's own device.
    DEVICE = enum.auto()
    # What a Hopper GPU would get, on any device.
    HOPPER = enum.auto()
    # The same as if the kernels were fast at any dtype and size, which lets tests be exact.
    ANY_DTYPE = enum.auto()
    # ONNX Runtime and TVM.
    EXPORT = enum.auto()

    @property
    def has_inductor(self) -> bool:
        """Whether what we leave gets fused with its neighbours."""
        return self is not Target.EXPORT

    @property
    def may_train(self) -> bool:
        return self is not Target.EXPORT

    @property
    def minds_sizes(self) -> bool:
        return self is not Target.ANY_DTYPE

    def why_unserved(
        self, kernels: Kernels, dtype: torch.dtype, device: torch.device
    ) -> str | None:
        if self is Target.DEVICE and (reason := _why_not_on(device, kernels)):
            return reason
        if self is Target.ANY_DTYPE and dtype in FLOATS:
            return None
        takes_float32 = kernels is Kernels.MEMORY_BOUND or (
            kernels is Kernels.LINEAR and self is Target.EXPORT
        )
        if dtype in HALVES or (takes_float32 and dtype == torch.float32):
            return None
        name = str(dtype).removeprefix("torch.")
        return f"it runs in {name}; the kernels need float16 or bfloat16, which autocast can give"


def _why_not_on(device: torch.device, kernels: Kernels) -> str | None:
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return "the kernels need an NVIDIA GPU"
    arch = _gpu.describe(device).arch
    if arch < _OLDEST_ARCH:
        return f"the kernels need sm_{_OLDEST_ARCH} or newer"
    if kernels is not Kernels.MEMORY_BOUND and arch != _gpu.HOPPER:
        return "the matrix and attention kernels need a Hopper GPU"
    return _native.cuda_unavailable_reason()

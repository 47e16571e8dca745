"""Where a rewritten graph is going to run, and so which of our kernels it can count on."""

import enum

import torch

from torch_kernels import _gpu
from torch_kernels.ops._core import _support

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)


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
    # The generation loop, which runs a graph as it is, and an op's reference where it must.
    DECODE = enum.auto()

    @property
    def has_inductor(self) -> bool:
        """Whether what we leave gets fused with its neighbours."""
        return self not in (Target.EXPORT, Target.DECODE)

    @property
    def may_train(self) -> bool:
        return self not in (Target.EXPORT, Target.DECODE)

    @property
    def minds_sizes(self) -> bool:
        return self is not Target.ANY_DTYPE

    def why_unserved(self, op_name: str, dtype: torch.dtype, device: torch.device) -> str | None:
        """Why none of our kernels takes the op's usual call with such operands."""
        if self is Target.DEVICE and (reason := _support.why_no_gpu(device)):
            return reason
        if self in (Target.ANY_DTYPE, Target.DECODE) and dtype in FLOATS:
            return None
        # Outside PyTorch, cuBLASLt with our epilogue is a gain too.
        if self is Target.EXPORT and op_name == "linear" and dtype == torch.float32:
            return None
        arch = _gpu.describe(device).arch if self is Target.DEVICE else _gpu.HOPPER
        reason = _support.for_dtype(op_name, dtype, arch).reason
        if reason and dtype in FLOATS and not _support.for_dtype(op_name, torch.half, arch).reason:
            hint = ", which autocast can give" * (dtype == torch.float32)
            return f"it runs in {str(dtype).removeprefix('torch.')}; {reason}{hint}"
        return reason

"""What every family of the table is made of."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

NONE, GELU, GELU_TANH, RELU, SILU, QUICK_GELU, SQUARED_RELU = range(7)
ACTIVATIONS = {
    NONE: lambda x: x,
    GELU: F.gelu,
    GELU_TANH: functools.partial(F.gelu, approximate="tanh"),
    RELU: F.relu,
    SILU: F.silu,
    QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    SQUARED_RELU: lambda x: F.relu(x) * F.relu(x),
}
HALF_DTYPES = (torch.float16, torch.bfloat16)


class Maker:
    """Makes normally distributed tensors, with the same values on every device."""

    def __init__(self, device, dtype, seed=0):
        self.device, self.dtype = device, dtype
        self.wide = torch.promote_types(dtype, torch.float32)
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape, dtype=None, scale=1.0):
        values = torch.randn(shape, generator=self._generator) * scale
        return values.to(self.device, dtype or self.dtype)

    def weight(self, *shape):
        """Scaled so that pre-activations stay where activations bend."""
        return self(*shape, scale=max(shape[-1], 1) ** -0.5)

    def targets(self, classes, *shape, ignored=-100, dtype=torch.int64):
        """Class indices, of which every fourth is `ignored`."""
        values = torch.randint(classes, shape, generator=self._generator)
        values.view(-1)[3::4] = ignored
        return values.to(self.device, dtype)

    def like(self, tensor):
        return self(*tensor.shape, dtype=tensor.dtype)


class GpuMaker(Maker):
    """These tensors are too large to draw on the CPU."""

    def __call__(self, *shape, dtype=None, scale=1.0):
        return (torch.randn(shape, device=self.device) * scale).to(dtype or self.dtype)


class Op(NamedTuple):
    name: str
    pytorch: Callable
    kernel: str | tuple[str, ...]  # How tk_last_kernel() starts.
    samples: dict[str, Callable]
    typical: tuple[str, ...]  # The samples that the costly tests use.
    unserved: tuple[str, ...] = ()  # The samples that run the reference even on Hopper.
    backend: str | None = None  # Set for the ops that are not in the native op table.
    mapped_in_one_call: tuple[int, ...] | None = None  # Positions, if vmap cannot map them all so.
    differentiable: bool = True  # Whether all floating arguments and outputs take gradients.
    function: Callable | None = None  # Runs in place of the op of that name.

    @property
    def needs_hopper(self):
        """Whether other GPUs run the reference."""
        return self.kernel in ("gemm_sm90", "attention_sm90", "cross_entropy", "moe", "fp8_blocks")

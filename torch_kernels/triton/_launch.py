"""Launches a Triton kernel: at once for real tensors, or into the graph that is being traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_kernels import _gpu
from torch_kernels.ops._core._operands import is_real
from torch_kernels.ops.backends import TRITON_IS_INTERPRETED


class Tiled(NamedTuple):
    """An argument that reaches the kernel as a TMA descriptor of blocks of `tensor`."""

    tensor: Tensor
    block: list[int]


def wrap_triton(kernel: Any, like: Tensor, programs: int) -> Callable[..., None]:
    """A function of the kernel's arguments that launches it on the device of `like`.

    It supplies the kernel's `OVERLAP`. `triton_op` looks for calls of this name, to key its caches
    on the kernels' source.
    """
    return functools.partial(_run if is_real(like) else _trace, kernel, like.device, programs)


def _run(kernel: Any, device: torch.device, programs: int, *args: Any, **options: Any) -> None:
    if TRITON_IS_INTERPRETED:
        kernel[(programs,)](*_with_descriptors(args), OVERLAP=False, **options)
        return
    overlap = _gpu.describe(device).arch == _gpu.HOPPER
    with torch.cuda.device(device):
        # Encoding a descriptor needs a current context, which a new thread lacks.
        torch.cuda.set_device(device)
        kernel[(programs,)](
            *_with_descriptors(args), OVERLAP=overlap, launch_pdl=overlap, **options
        )


def _with_descriptors(args: Sequence[Any]) -> list[Any]:
    return [TensorDescriptor.from_tensor(*arg) if isinstance(arg, Tiled) else arg for arg in args]


def _trace(kernel: Any, device: torch.device, programs: int, *args: Any, **options: Any) -> None:
    named = zip(kernel.arg_names, args, strict=False)
    blocks = {name: arg.block for name, arg in named if isinstance(arg, Tiled)}
    tensors = [arg.tensor if isinstance(arg, Tiled) else arg for arg in args]
    with _MarkDescriptors(blocks):
        # Inductor's launcher does not overlap kernels.
        torch.library.wrap_triton(kernel)[(programs,)](*tensors, OVERLAP=False, **options)


class _MarkDescriptors(torch.overrides.TorchFunctionMode):
    """Tells the traced launch which of its tensors are descriptors, as Dynamo would.

    `wrap_triton` cannot in torch 2.11, and making them on the GPU costs a short kernel 30%.
    """

    def __init__(self, blocks: dict[str, list[int]]) -> None:
        super().__init__()
        self._metadata = {name: ("stable", (block,)) for name, block in blocks.items()}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if "tma_descriptor_metadata" in kwargs:
            kwargs = kwargs | {"tma_descriptor_metadata": self._metadata}
        return function(*args, **kwargs)

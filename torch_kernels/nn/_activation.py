import torch
from torch import Tensor

from torch_kernels.ops.activation import gelu, is_tanh_form


class GELU(torch.nn.GELU):
    """`torch.nn.GELU` on `torch_kernels.gelu`."""

    def __init__(self, approximate: str = "none") -> None:
        is_tanh_form(approximate)  # Report a bad name here, not at the first call.
        super().__init__(approximate)

    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, self.approximate)

"""The stack of MLP blocks that the bridges are measured on."""

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_kernels

BLOCKS, WIDTH, HIDDEN = 12, 768, 3072
INPUT_SHAPE = (32, 512, WIDTH)


class Stack(torch.nn.Module):
    """`x + down(gelu(up(x)))`, again and again, on our ops or on PyTorch's."""

    def __init__(self, blocks: int, width: int, hidden: int) -> None:
        super().__init__()
        self.ups = torch.nn.ModuleList(torch.nn.Linear(width, hidden) for _ in range(blocks))
        self.downs = torch.nn.ModuleList(torch.nn.Linear(hidden, width) for _ in range(blocks))
        self.uses_our_ops = False
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        for up, down in zip(self.ups, self.downs, strict=True):
            if self.uses_our_ops:
                hidden = torch_kernels.linear(x, up.weight, up.bias, activation="gelu")
                x = torch_kernels.linear(hidden, down.weight, down.bias, residual=x)
            else:
                x = x + down(F.gelu(up(x)))
        return x

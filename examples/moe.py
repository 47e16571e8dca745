"""A mixture-of-experts layer on grouped_gemm, fitted to a function.

    python examples/moe.py [--device cuda] [--steps 200]

No shape depends on the routing and the host never reads it. So no token is dropped or padded, and
the layer can be compiled as one graph or captured in a CUDA graph.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels.nn import GroupedLinear


class MixtureOfExperts(torch.nn.Module):
    """Each token passes through the `top_k` two-layer MLPs that a router scores highest."""

    def __init__(self, width: int, hidden: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = torch.nn.Linear(width, experts, bias=False)
        self.up = GroupedLinear(experts, width, hidden, activation="gelu")
        self.down = GroupedLinear(experts, hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        scores, choices = self.router(tokens).topk(self.top_k)

        # A row for each choice, sorted by expert. bincount would wait for the GPU.
        sorted_choices, order = choices.flatten().sort(stable=True)
        experts = torch.arange(self.up.num_groups, device=x.device)
        offsets = torch.searchsorted(sorted_choices, experts, right=True)
        rows = tokens.index_select(0, order // self.top_k)

        rows = self.down(self.up(rows, offsets), offsets)

        rows = torch.empty_like(rows).index_copy(0, order, rows).unflatten(0, choices.shape)
        out: Tensor = (rows * scores.softmax(-1).unsqueeze(-1)).sum(1)
        return out.view(x.shape)


def fit(device: str, steps: int) -> list[float]:
    """The loss at each step of learning `sin(2x)`."""
    torch.manual_seed(0)
    layer = MixtureOfExperts(width=16, hidden=64, experts=8, top_k=2).to(device)
    optimizer = torch.optim.Adam(layer.parameters(), lr=1e-2)
    losses = []
    for _ in range(steps):
        x = torch.randn(512, 16, device=device)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
            loss = F.mse_loss(layer(x), (2 * x).sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return [loss.item() for loss in losses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    for step, loss in enumerate(fit(arguments.device, arguments.steps), 1):
        if step == 1 or step % 50 == 0:
            print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    main()

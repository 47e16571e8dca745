import torch
from torch import Tensor

from torch_kernels.ops.rope import rope


class RotaryEmbedding(torch.nn.Module):
    """Rotates pair `i` of the first `dim` features by `position * base ** (-2 * i / dim)`.

    It has no parameters or buffers, so converting a model to half precision cannot round its
    frequencies, and its state dict is empty.
    """

    def __init__(self, dim: int, base: float = 10000.0, *, interleaved: bool = False) -> None:
        if dim <= 0 or dim % 2 != 0:
            raise ValueError(f"RotaryEmbedding: dim is {dim}, but must be positive and even")
        if not base > 0:
            raise ValueError(f"RotaryEmbedding: base is {base}, but must be positive")
        super().__init__()
        self.dim, self.base, self.interleaved = dim, base, interleaved

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """`cos` and `sin` in float32, of shape `(*positions.shape, dim)`, for layers to share."""
        steps = torch.arange(0, self.dim, 2, dtype=torch.float32, device=positions.device)
        angles = positions.float().unsqueeze(-1) * (1 / self.base ** (steps / self.dim))
        angles = torch.stack((angles, angles), -1 if self.interleaved else -2).flatten(-2)
        return angles.cos(), angles.sin()

    def forward(
        self, q: Tensor, k: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Embeds `(batch, heads, seq, features)` at positions `(seq,)` or `(batch, seq)`.

        By default they count from 0.
        """
        if positions is None:
            positions = torch.arange(q.shape[-2], device=q.device)
        return rope(q, k, *self.tables(positions), self.interleaved)

    def extra_repr(self) -> str:
        return f"{self.dim}, base={self.base}, interleaved={self.interleaved}"

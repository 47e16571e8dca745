"""The gradient of a large half-precision embedding, for Inductor.

PyTorch's formula clears a float32 copy of the whole table, adds the batch's rows to it and rounds
it. With a vocabulary of 128k that moves five times the bytes of the result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_kernels._torch_compat import embedding_dense_backward, select_decomp_table
from torch_kernels.ops._core._registration import ROWS
from torch_kernels.rewrite._target import HALVES

aten = torch.ops.aten


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Inductor's own, but for this one. A tied head's gradient is then rounded in the same pass."""
    rounding = torch.ops.Kernels._scale_and_round.default
    own = {aten.embedding_dense_backward.default: _gradient, rounding: ROWS[rounding].reference}
    return {**select_decomp_table(), **own}


def _gradient(
    grad: Tensor, indices: Tensor, rows: int, padding_index: int, is_scaled: bool
) -> Tensor:
    count = indices.numel()
    is_sparse = statically_known_true(count > 0) and statically_known_true(2 * count <= rows)
    if is_scaled or not is_sparse or grad.dtype not in HALVES or grad.dim() != indices.dim() + 1:
        stock: Tensor = embedding_dense_backward(grad, indices, rows, padding_index, is_scaled)
        return stock

    tokens = indices.reshape(count).long()
    terms = grad.reshape(count, -1).float().masked_fill((tokens == padding_index)[:, None], 0)
    # A token's sum is kept at one of its positions in the batch. It does not matter at which.
    positions = torch.arange(count, device=grad.device)
    slots = aten._unsafe_index_put(tokens.new_full((rows,), -1), [tokens], positions)
    sums = aten._unsafe_index_put(torch.zeros_like(terms), [slots[tokens]], terms, True)
    return torch.where((slots >= 0)[:, None], sums[slots.clamp(min=0)], 0).to(grad.dtype)

"""Launches the attention kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_kernels import _gpu
from torch_kernels.ops._core._operands import ceil_div, tma_can_address
from torch_kernels.triton._attention_kernels import (
    forward,
    key_value_gradients,
    padded_head_size,
    query_gradient,
)
from torch_kernels.triton._attention_tiles import AttentionConfig
from torch_kernels.triton._launch import Tiled, wrap_triton


class Attention(NamedTuple):
    """A problem that is not empty and has a positive scale. Last dimensions are contiguous."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool


def launch_forward(
    problem: Attention, out: Tensor, log_sums: Tensor | None, config: AttentionConfig
) -> None:
    args, options = _arguments(problem, [(out, config.block_q)], [log_sums], config)
    wrap_triton(forward, out, _tile_count(problem.q, config.block_q))(*args, **options)


def launch_query_gradient(
    problem: Attention,
    out: Tensor,
    grad: Tensor,
    grad_q: Tensor | None,
    statistics: Sequence[Tensor],
    config: AttentionConfig,
) -> None:
    """Reads the first of `statistics`, the log sums, and writes the second."""
    tensors = [(tensor, config.block_q) for tensor in (out, grad, grad_q)]
    args, options = _arguments(problem, tensors, statistics, config)
    wrap_triton(query_gradient, out, _tile_count(problem.q, config.block_q))(*args, **options)


def launch_key_value_gradients(
    problem: Attention,
    grad: Tensor,
    grad_k: Tensor | None,
    grad_v: Tensor | None,
    statistics: Sequence[Tensor],
    config: AttentionConfig,
) -> None:
    tensors = [(grad, config.block_q), (grad_k, config.block_k), (grad_v, config.block_k)]
    args, options = _arguments(problem, tensors, statistics, config)
    wrap_triton(key_value_gradients, grad, _tile_count(problem.k, config.block_k))(*args, **options)


def _tile_count(tensor: Tensor, block_rows: int) -> int:
    batches, heads, rows, _ = tensor.shape
    return batches * heads * ceil_div(rows, block_rows)


def _arguments(
    problem: Attention,
    others: Sequence[tuple[Tensor | None, int]],
    statistics: Sequence[Tensor | None],
    config: AttentionConfig,
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments that the three kernels take alike. Each tensor comes with its block's rows."""
    q, k, v, scale, causal = problem
    has_tma = _gpu.describe(q.device).arch == _gpu.HOPPER
    sources: list[Tiled | Tensor | None] = []
    strides: list[int] = []
    for tensor, rows in [(q, config.block_q), (k, config.block_k), (v, config.block_k), *others]:
        if tensor is not None and has_tma and tma_can_address(tensor):
            sources.append(Tiled(tensor, [1, 1, rows, padded_head_size(int(tensor.shape[3]))]))
            strides += 0, 0, 0
        else:
            sources.append(tensor)
            strides += (0, 0, 0) if tensor is None else tensor.stride()[:3]

    batches, heads, queries, head_size = q.shape
    sizes = batches, heads, heads // k.shape[1], queries, k.shape[2]
    return [*sources, *statistics, scale, *sizes, *strides], {
        "QK_HEAD_SIZE": int(head_size),
        "V_HEAD_SIZE": int(v.shape[3]),
        "CAUSAL": causal,
        "BLOCK_Q": config.block_q,
        "BLOCK_K": config.block_k,
        "num_warps": config.warps,
        "num_stages": config.stages,
    }

"""What attention means: its arguments, the layout of its results, and its reference."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels.ops._operands import aligned

MAX_HEAD_SIZE = 256

_FLOATING_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FUSED_WIDTH_STEP = 8
_FEW_SCORES = 2**18


def check_attention(op_name: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Raises on bad arguments."""

    def reject(problem: str) -> None:
        raise RuntimeError(f"{op_name}: {problem}")

    if q.dtype not in _FLOATING_DTYPES:
        reject(f"q has dtype {q.dtype}, but needs a floating one")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != 4:
            reject(
                f"{name} has shape {list(tensor.shape)}, but needs (batch, heads, seq, head_dim)"
            )
        if tensor.dtype != q.dtype:
            reject(f"{name} has dtype {tensor.dtype}, but needs q's {q.dtype}")
        if tensor.device != q.device:
            reject(f"{name} is on device {tensor.device}, but q is on {q.device}")
        if not 1 <= tensor.shape[3] <= MAX_HEAD_SIZE:
            reject(f"{name} has a head size of {tensor.shape[3]}, but needs 1 to {MAX_HEAD_SIZE}")
    if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3]:
        reject(
            f"k has shape {list(k.shape)}, but needs the batch and head size of q's {list(q.shape)}"
        )
    if k.shape[1] != q.shape[1] and (k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0):
        reject(f"k has {k.shape[1]} heads, but needs a number that divides q's {q.shape[1]}")
    if v.shape[:3] != k.shape[:3]:
        reject(
            f"v has shape {list(v.shape)}, but needs the first three sizes of k's {list(k.shape)}"
        )


def empty_heads(like: Tensor, width: int) -> Tensor:
    """A dense tensor with the heads inside the rows if `like` has them there, as SDPA gives."""
    batches, heads, rows, _ = like.shape
    if _has_heads_inside(like):
        strides = rows * heads * width, width, heads * width, 1
        return like.new_empty_strided((batches, heads, rows, width), strides)
    return like.new_empty((batches, heads, rows, width))


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool, *, fused: bool
) -> Tensor:
    """Attention in plain PyTorch.

    `fused` allows SDPA's kernels, which never hold the scores but have first derivatives only.
    """
    scale = default_scale(q) if scale is None else scale
    heads_inside = _has_heads_inside(q)
    if fused and scale > 0 and q.numel() > 0 and k.numel() > 0:
        out = _fused(q, k, v, scale, causal)
    else:
        out = _spelled_out(q, _per_query_head(k, q), _per_query_head(v, q), scale, causal)
    return out.transpose(1, 2).contiguous().transpose(1, 2) if heads_inside else out.contiguous()


def default_scale(q: Tensor) -> float:
    return float(int(q.shape[3]) ** -0.5)


def _has_heads_inside(tensor: Tensor) -> bool:
    _, heads, rows, _ = tensor.shape
    return bool(heads > 1 and rows > 1 and tensor.stride(1) < tensor.stride(2))


def _per_query_head(tensor: Tensor, q: Tensor) -> Tensor:
    if tensor.shape[1] == q.shape[1]:
        return tensor
    return tensor.unsqueeze(2).expand(-1, -1, q.shape[1] // tensor.shape[1], -1, -1).flatten(1, 2)


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    v_width = v.shape[3]
    scores = math.prod((*q.shape[:3], k.shape[2]))
    if isinstance(scores, torch.SymInt) or scores > _FEW_SCORES:
        # SDPA silently holds all the scores where no fused kernel takes the heads or the widths.
        width = max(q.shape[3], v_width)
        width += -width % _FUSED_WIDTH_STEP
        q, k, v = (
            x if x.shape[3] == width else F.pad(x, (0, width - x.shape[3])) for x in (q, k, v)
        )
        if q.is_cuda:
            k, v = _per_query_head(k, q), _per_query_head(v, q)
    q, k, v = map(_readable, (q, k, v))
    out = F.scaled_dot_product_attention(
        q,
        k,
        v,
        is_causal=causal,
        scale=scale,
        enable_gqa=bool(k.shape[1] != q.shape[1]),
    )
    return out if out.shape[3] == v_width else out[..., :v_width]


def _readable(tensor: Tensor) -> Tensor:
    """SDPA's fused kernels decline a strided row, and on the GPU fault on a misaligned one."""
    if tensor.is_cuda:
        return aligned(tensor)
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _spelled_out(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    with torch._C._DisableAutocast():
        scores = q.to(wide) @ k.to(wide).mT * scale
        if causal:
            rows, columns = (torch.arange(size, device=q.device) for size in scores.shape[2:])
            scores = scores.masked_fill(columns > rows.unsqueeze(1), float("-inf"))
        return (scores.softmax(-1) @ v.to(wide)).to(q.dtype)

"""The op `multi_head_attention`: `attention` over `(batch, seq, heads * head_dim)` tensors.

Exports use it, because a transpose is a copy in ONNX Runtime and TVM.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import is_differentiating, is_transformed
from torch_kernels.ops._core._registration import Cast, register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import broadcast_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.attention import _rows
from torch_kernels.ops.attention._fallback import attend_fused
from torch_kernels.ops.attention._meaning import Call, attend, check_attention

_NAME = "multi_head_attention"
_OFFSETS = 6  # Among the arguments after the mask.


def split_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    key_heads: int,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    *bounds: Any,
) -> Call:
    for name, count in (("heads", heads), ("key_heads", key_heads)):
        if count < 1:
            raise RuntimeError(f"{_NAME}: {name} is {count}, but needs to be at least 1")
    q, k, v = _split("q", q, heads), _split("k", k, key_heads), _split("v", v, key_heads)
    return Call(q, k, v, attn_mask, 0.0, is_causal, scale, True, *bounds)


def _split(name: str, tensor: Tensor, heads: int) -> Tensor:
    if tensor.dim() != 3 or tensor.shape[2] % heads != 0:
        raise RuntimeError(
            f"{_NAME}: {name} has shape {list(tensor.shape)}, but needs "
            f"(batch, seq, {heads} * head_dim)"
        )
    return tensor.view(*tensor.shape[:2], heads, tensor.shape[2] // heads).transpose(1, 2)


def merge_heads(out: Tensor) -> Tensor:
    return out.transpose(1, 2).flatten(2).contiguous()


def _reference(*args: Any) -> Tensor:
    call = split_call(*args)
    if is_transformed():
        check_attention(_NAME, call)
    return merge_heads(attend(call))


def _fallback(*args: Any) -> Tensor:
    return merge_heads(attend_fused(split_call(*args)))


def _divert(keyset: DispatchKeySet, *args: Any) -> Tensor | None:
    """In PyTorch the views are free, so `attention` trains it."""
    if not is_differentiating(*args):
        return None
    call = split_call(*args)
    check_attention(_NAME, call)
    return merge_heads(_rows.row.op(*call))


def _fake(*args: Any) -> Tensor:
    call = split_call(*args)
    check_attention(_NAME, call)
    batches, heads, queries, _ = call.q.shape
    return call.q.new_empty((batches, queries, heads * call.v.shape[3]))


def _autocast(cast: Cast, *args: Any) -> tuple[Any, ...]:
    return *map(cast, args[:3]), *args[3:5], *map(cast, args[5:6]), *args[6:]


row = NativeRow(_NAME, _reference, _fallback, is_opaque=True)
register(
    row,
    autocast=_autocast,
    vmap=_rows.mapped_into_batch(row.op),
    fake=_fake,
    divert=_divert,
)


@sharding_rule("multi_head_attention")
def _multi_head_attention_rule(
    q: Any, k: Tensor, v: Tensor, heads: int, key_heads: int, mask: Tensor | None = None, *rest: Any
) -> Rule:
    def by_head() -> Tensor:
        return merge_heads(
            torch.ops.Kernels.attention(*split_call(q, k, v, heads, key_heads, mask, *rest))
        )

    batch = "batch", None, None
    inputs = [
        batch,
        batch,
        batch,
        (),
        (),
        broadcast_labels(mask, (*batch, None)),
        (),
        (),
        ("batch",),
    ]
    has_whole_heads = math.gcd(heads, key_heads) % q.device_mesh.size() == 0
    is_packed = any(offsets is not None for offsets in rest[_OFFSETS : _OFFSETS + 2])
    ways = [] if is_packed else ["batch"]
    return Rule(inputs, [batch], ways, unfused=by_head if has_whole_heads else None)

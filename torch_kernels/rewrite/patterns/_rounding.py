"""Results that a model holds in float32 only until the next op rounds them, as under autocast."""

import torch
from torch.fx import Node

from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import RESHAPES, aten, calls, dtype, is_cast, ours, value

_LOWERED_BY_AUTOCAST = (
    aten.linear,
    aten.addmm,
    aten.mm,
    aten.matmul,
    aten.scaled_dot_product_attention,
    ours.attention,
)
_VIEWS = (aten.transpose, aten.permute, aten.unsqueeze, aten.expand, aten.contiguous, *RESHAPES)


def widened_like(graph: Graph, new: Node, old: Node) -> Node | None:
    """`new` in the dtype of `old`. None if a user of `old` would then see less precision."""
    if dtype(new) == dtype(old):
        return new
    if not all(_rounds_to(user, old, dtype(new)) for user in old.users):
        return None
    return graph.call(aten.to.dtype, new, dtype(old))


def narrows(user: Node, node: Node) -> bool:
    """Whether `user` starts by rounding `node` to a narrower dtype."""
    return any(
        half != dtype(node) and _rounds_to(user, node, half)
        for half in (torch.float16, torch.bfloat16)
    )


def _rounds_to(user: Node, node: Node, to: torch.dtype) -> bool:
    if calls(user, *_VIEWS):
        return all(_rounds_to(each, user, to) for each in user.users)
    if calls(user, ours.linear, ours.mlp, ours.gated_mlp) and user.args[0] is not node:
        return False
    is_ours = getattr(user.target, "namespace", None) == "Kernels"
    if not (is_cast(user) or is_ours or calls(user, *_LOWERED_BY_AUTOCAST)):
        return False
    result = value(user)
    return bool((result[0] if isinstance(result, (tuple, list)) else result).dtype == to)

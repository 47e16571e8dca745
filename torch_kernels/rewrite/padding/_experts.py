"""Experts sort the tokens, and yet treat each on its own. For the stage they become one node."""

import torch
from torch import Tensor, fx, nn

from torch_kernels.rewrite._sorted_region import LOOKUPS, SortedRegion
from torch_kernels.rewrite.graph._effects import Mode, modes_of
from torch_kernels.rewrite.graph._nodes import (
    aten,
    calls,
    dtype,
    operands,
    rank,
    shape,
    source,
)
from torch_kernels.rewrite.padding._builder import Builder
from torch_kernels.rewrite.padding._layouts import NotPerToken

_library = torch.library.Library("torch_kernels", "FRAGMENT")
_library.define(
    "experts(Tensor[] rows, Tensor[] weights, int[] features, ScalarType dtype, int body) -> Tensor"
)
torch.library.register_fake(
    "torch_kernels::experts",
    lambda rows, _, features, dtype, body: rows[0].new_empty(
        rows[0].shape[0], *features, dtype=dtype
    ),
    lib=_library,
)
# The first of `rows` has each token's choices in a row. The result has a row for each choice, and
# so have the others of `rows`, or else one for each token.
experts = torch.ops.torch_kernels.experts.default


def fold_experts(graph: fx.Graph) -> list[fx.GraphModule]:
    """Returns the bodies of the new nodes."""
    bodies: list[fx.GraphModule] = []
    sorts = [node for node in graph.nodes if calls(node, aten.sort) and rank(source(node)) == 1]
    modes = modes_of(graph, Mode.current()) if sorts else {}
    for sort in sorts:
        try:
            region = SortedRegion(sort)
        except NotPerToken:
            continue
        if len({modes[node] for node in region.nodes}) == 1:
            bodies.append(_fold(region, len(bodies)))
    return bodies


def unfold_experts(builder: Builder, bodies: list[fx.GraphModule]) -> None:
    graph = builder.graph.module.graph
    for node in graph.find_nodes(op="call_function", target=experts):
        rows, weights, *_, body = operands(node)
        with builder.before(node, node):
            node.replace_all_uses_with(builder.trace(bodies[body].forward, *rows, *weights))
        graph.erase_node(node)


def _fold(region: SortedRegion, number: int) -> fx.GraphModule:
    *inner, last = region.nodes
    steps = [x for x in inner if region.kinds[x] not in ("empty", "inverse", "scatter")]
    given = dict.fromkeys(x for node in steps for x in node.all_input_nodes)
    weights = [x for x in given if x not in region.kinds and x not in region.rows]
    sorted_result = source(last) if calls(last, *LOOKUPS) else operands(last)[3]
    body = fx.Graph()
    copies = {x: body.placeholder(x.name) for x in (*region.rows, *weights)}
    for node in steps:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output(body.call_function(_unsorted, (copies[sorted_result], copies[region.order])))
    with last.graph.inserting_before(last):
        args = region.rows, weights, shape(last)[1:], dtype(last), number
        folded = last.graph.call_function(experts, args)
    folded.meta = last.meta
    last.replace_all_uses_with(folded)
    for node in reversed(region.nodes):
        last.graph.erase_node(node)
    return fx.GraphModule(nn.Module(), body)


def _unsorted(rows: Tensor, order: Tensor) -> Tensor:
    return torch.empty_like(rows).index_copy(0, order, rows)

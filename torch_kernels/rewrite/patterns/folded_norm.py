"""In inference, a norm that alone reads a layer's result becomes that layer's epilogue.

It is a last step, so that all others see two ordinary ops.
"""

from torch import fx
from torch.fx import Node

from torch_kernels.ops.activation import NONE
from torch_kernels.rewrite.graph._effects import storages, written_by
from torch_kernels.rewrite.graph._nodes import (
    arguments,
    calls,
    dtype,
    equal,
    is_tensor,
    needs_gradient,
    ours,
    shape,
    sole_user,
    source,
    value,
)
from torch_kernels.rewrite.patterns.linear import layer_of


def fold_norms(module: fx.GraphModule) -> None:
    graph = module.graph
    norms = [node for node in graph.nodes if _may_fold(node)]
    written = set().union(*map(written_by, graph.nodes)) if norms else set()
    for norm in (each for each in norms if not storages(*each.all_input_nodes) & written):
        layer, given = source(norm), arguments(norm)
        own = arguments(layer)
        with graph.inserting_before(layer):
            first = own["x"], own.get("weight"), own.get("bias")
            if calls(layer, ours.mlp):
                args = own["x"], own["w1"], own["b1"], None, own["activation"]
                first = graph.call_function(ours.linear.default, args), own["w2"], own["b2"]
            scales = given["weight"], given.get("bias"), given["eps"], calls(norm, ours.layer_norm)
            fused = graph.call_function(
                ours.linear_norm.default, (*first, own["residual"], *scales)
            )
        fused.meta = norm.meta
        norm.replace_all_uses_with(fused)
        graph.erase_node(norm)
        graph.erase_node(layer)
    if norms:
        module.recompile()


def _may_fold(norm: Node) -> bool:
    if not calls(norm, ours.layer_norm, ours.rms_norm) or needs_gradient(norm):
        return False
    layer, given = source(norm), arguments(norm)
    is_plain = (found := layer_of(layer)) is not None and found.activation == NONE
    if not (is_plain or calls(layer, ours.mlp)) or not sole_user(layer):
        return False
    parameters, residual = norm.all_input_nodes[1:], arguments(layer)["residual"]
    tensors = norm, *parameters, *layer.all_input_nodes
    return (
        (given["dims"], given["weight_offset"]) == (1, 0)
        and all(x.op == "placeholder" for x in parameters)
        # Otherwise autocast converts some.
        and all(is_tensor(x) and dtype(x) == dtype(layer) for x in tensors)
        and not any(hasattr(value(x), "placements") for x in tensors)
        and (residual is None or equal(shape(residual), shape(layer)))
    )

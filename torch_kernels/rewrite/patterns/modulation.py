"""A diffusion block's norm, with the sample's own scale and shift, and its gated residual."""

from typing import Any

from torch.fx import Node

from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    aten,
    before_widening,
    both_orders,
    broadcasts,
    dtype,
    equal,
    is_fusable,
    is_tensor,
    needs_gradient,
    number,
    ours,
    shape,
    sole_user,
    value,
)
from torch_kernels.rewrite.patterns.norm import Norm, forms_of, norm_at


def modulated_norm(graph: Graph, node: Node) -> None:
    if not (found := norm_at(node)) or found.dims != 1:
        return
    norm, x = forms_of(found)[-1], before_widening(found.x)
    modulated, terms = _modulated(norm), _gated_sum(x)
    norm = modulated or norm
    # Both results of one op need a gradient, or neither does.
    terms = terms if needs_gradient(norm.result) == needs_gradient(x) else None
    if not (modulated or terms) or dtype(norm.result) != dtype(x) or not value(x).is_contiguous():
        return
    # Inductor would do that work in the same pass.
    is_beside_work = (is_fusable(x) and not terms) or all(map(is_fusable, norm.result.users))
    if graph.target.has_inductor and is_beside_work:
        return
    graph.require("layer_norm", x)
    parameters = (each and before_widening(each) for each in (norm.weight, norm.bias))
    args = *(terms or [x]), *parameters, norm.eps, norm.weight_offset, norm.is_centered
    if graph.why_unserved(name := "add_modulated_norm" if terms else "modulated_norm", args):
        return
    new = graph.call(getattr(ours, name).default, *args)
    results = zip((norm.result, x), graph.unpack(new) if terms else [new], strict=False)
    graph.replace(dict(results))


def _modulated(norm: Norm) -> Norm | None:
    """With the product and any sum after it, if it has no parameters of its own."""
    product = sole_user(norm.result)
    scale = _other(product, aten.mul, norm.result)
    if norm.weight or norm.bias or not product or not scale:
        return None
    norm = norm._replace(result=product, weight=scale)
    for plain, constant in both_orders(scale, aten.add):
        offset = number(constant)
        if offset is not None and is_tensor(plain) and dtype(plain).is_floating_point:
            norm = norm._replace(weight=plain, weight_offset=offset)
    total = sole_user(product)
    shift = _other(total, aten.add, product)
    return norm._replace(result=total, bias=shift) if total and shift else norm


def _gated_sum(total: Node) -> tuple[Node, Node, Node | None] | None:
    """`(x, residual, gate)` if the node is `residual + gate * x`."""
    for residual, term in both_orders(total, aten.add):
        for x, _ in both_orders(term, aten.mul):
            gate = _other(term, aten.mul, x)
            if gate and sole_user(term) and all(_is_like(each, total) for each in (x, residual)):
                return x, residual, gate
    return None


def _other(node: Any, op: Any, rows: Any) -> Node | None:
    """The operand beside `rows`, if it has a value for each feature and fewer rows."""
    for own, other in both_orders(node, op):
        if own is rows and is_tensor(rows) and is_tensor(other) and dtype(other).is_floating_point:
            sizes, full = shape(other), shape(rows)
            if broadcasts(sizes, full) and equal(sizes[-1:], full[-1:]) and not equal(sizes, full):
                return other  # type: ignore[no-any-return]
    return None


def _is_like(term: Any, total: Node) -> bool:
    if not is_tensor(term) or not equal(shape(term), shape(total)) or dtype(term) != dtype(total):
        return False
    return bool(value(term).is_contiguous())

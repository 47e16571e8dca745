"""LayerNorm and RMSNorm, as PyTorch's ops or spelled out, and the sum before them."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._layout import dim_order
from torch_kernels.rewrite.graph._nodes import (
    arguments,
    aten,
    before_casts,
    before_widening,
    both_orders,
    broadcasts,
    calls,
    dtype,
    equal,
    is_cast,
    is_division,
    is_fusable,
    is_tensor,
    needs_gradient,
    number,
    op_of,
    operands,
    ours,
    rank,
    shape,
    sole_user,
    source,
    value,
)
from torch_kernels.rewrite.patterns._rounding import narrows
from torch_kernels.rewrite.patterns._statistics import statistic_of
from torch_kernels.rewrite.patterns.fp8_blocks import is_read_in_blocks
from torch_kernels.rewrite.patterns.linear import product_and_residual

_POWERS = {aten.sqrt: 0.5, aten.rsqrt: -0.5, aten.reciprocal: -1.0}
_WITH_ADD = {ours.layer_norm: ours.add_layer_norm, ours.rms_norm: ours.add_rms_norm}

# The kernels are fast on rows of whole 16-byte pieces that fit in registers.
_PIECE_BYTES = 16
_LONGEST_ROW_BYTES = 32 * 1024


class Norm(NamedTuple):
    """A norm as far as it has been recognised, which is up to the node `result`."""

    result: Node
    x: Node
    is_centered: bool
    dims: int
    eps: float
    weight: Node | None = None
    bias: Node | None = None
    weight_offset: float = 0.0


def layer_norm(graph: Graph, node: Node) -> None:
    if (norm := norm_at(node)) and norm.is_centered:
        _replace(graph, norm)


def rms_norm(graph: Graph, node: Node) -> None:
    if (norm := norm_at(node)) and not norm.is_centered:
        _replace(graph, norm)


def add_norm(graph: Graph, node: Node) -> None:
    """A norm of a sum that no product has taken as its residual."""
    if op_of(node) not in _WITH_ADD:
        return
    total, *rest = operands(node)
    if needs_gradient(node) != needs_gradient(total):  # Both of the op's results would need one.
        return
    for x, residual in both_orders(total, aten.add):
        are_floating = all(is_tensor(t) and dtype(t).is_floating_point for t in (x, residual))
        if are_floating and equal(shape(x), shape(total)):
            fused = graph.call(_WITH_ADD[op_of(node)].default, x, residual, *rest)
            graph.replace(dict(zip((node, total), graph.unpack(fused), strict=True)))
            return


def norm_at(node: Node) -> Norm | None:
    return _from_op(node) or _spelled_out(node)


def forms_of(norm: Norm) -> list[Norm]:
    """The norm, and then with each cast and parameter that follows it."""
    forms = [norm]
    while longer := _extended(forms[-1]):
        forms.append(longer)
    return forms


def _from_op(node: Node) -> Norm | None:
    if not calls(node, aten.layer_norm, aten.rms_norm):
        return None
    given = arguments(node)
    eps = number(given["eps"])
    if eps is None:
        eps = torch.finfo(torch.promote_types(dtype(node), torch.float32)).eps
    is_centered, dims = calls(node, aten.layer_norm), len(given["normalized_shape"])
    return Norm(node, source(node), is_centered, dims, eps, given["weight"], given.get("bias"))


def _spelled_out(node: Node) -> Norm | None:
    """From `variance + eps` on, to where its inverse root scales the input."""
    for variance, constant in both_orders(node, aten.add):
        statistic = statistic_of(variance) if is_tensor(variance) else None
        if statistic is None or (eps := number(constant)) is None:
            continue
        factor, power = node, 1.0
        while (user := sole_user(factor)) is not None and (step := _power_of(user, factor)):
            factor, power = user, power * step
        if user is None:
            return None
        scaled = [other for own, other in both_orders(user, aten.mul) if own is factor]
        if is_division(user) and user.args[1] is factor:
            scaled, power = [user.args[0]], -power
        if power != -0.5 or not scaled or not is_tensor(scaled[0]):
            return None
        norm = Norm(user, statistic.x, statistic.is_centered, statistic.dims, eps)
        if statistic.is_numerator(scaled[0]):
            return norm
        for numerator, weight in both_orders(scaled[0], aten.mul):
            if is_tensor(numerator) and statistic.is_numerator(numerator):
                return _with_weight(norm, weight)
    return None


def _power_of(node: Node, base: Node) -> float | None:
    if is_cast(node) and source(node) is base:
        return 1.0
    if calls(node, aten.pow) and node.args[0] is base:
        return number(node.args[1])
    is_one_times = any(a is base and number(b) == 1 for a, b in both_orders(node, aten.mul))
    return 1.0 if is_one_times else _POWERS.get(op_of(node))


def _is_parameter(arg: Any, norm: Norm) -> bool:
    is_floating = is_tensor(arg) and dtype(arg).is_floating_point
    return is_floating and equal(shape(arg), shape(norm.x)[-norm.dims :])


def _with_weight(norm: Norm, weight: Any) -> Norm | None:
    if not _is_parameter(weight, norm):
        return None
    for plain, constant in both_orders(before_casts(weight), aten.add):
        if _is_parameter(plain, norm) and (offset := number(constant)) is not None:
            return norm._replace(weight=plain, weight_offset=offset)
    return norm._replace(weight=weight)


def _extended(norm: Norm) -> Norm | None:
    """With the next node, if that is a cast, the weight or the bias."""
    user = sole_user(norm.result)
    if user is None:
        return None
    longer = norm._replace(result=user)
    if is_cast(user) and source(user) is norm.result:
        return longer
    for own, other in both_orders(user, aten.mul):
        if own is norm.result and norm.weight is None and norm.bias is None:
            return _with_weight(longer, other)
    for own, other in both_orders(user, aten.add):
        if own is norm.result and norm.is_centered and norm.bias is None:
            return longer._replace(bias=other) if _is_parameter(other, norm) else None
    return None


def _replace(graph: Graph, norm: Norm) -> None:
    forms = forms_of(norm)
    # The op's result has the dtype of its input.
    inputs = {dtype(x): x for x in (before_casts(norm.x), norm.x, before_widening(norm.x))}
    norm = next((form for form in reversed(forms) if dtype(form.result) in inputs), norm)
    x = inputs.get(dtype(norm.result), norm.x)
    graph.require("layer_norm", x)
    if graph.target.has_inductor:
        _require_an_edge(graph, x, norm)

    weight, bias = (p if p is None else before_widening(p) for p in (norm.weight, norm.bias))
    options = norm.dims, norm.eps, norm.weight_offset
    # Heads that were moved before the tokens have evenly spaced rows only where they came from.
    orders = [dim_order(graph.evaluate(aten.alias.default, (each,))) for each in (x, norm.result)]
    is_by_head = norm.dims == 1 and orders == [[0, 2, 1, 3]] * 2
    x = graph.call(aten.transpose.int, x, 1, 2) if is_by_head else x
    if norm.is_centered:
        new = graph.call(ours.layer_norm.default, x, weight, bias, *options)
    else:
        new = graph.call(ours.rms_norm.default, x, weight, *options)
    graph.replace({norm.result: graph.call(aten.transpose.int, new, 1, 2) if is_by_head else new})


def _require_an_edge(graph: Graph, x: Node, norm: Norm) -> None:
    """Declines where Inductor's kernel would do more than ours in one pass, or do it faster."""
    terms = operands(x)[:2] if both_orders(x, aten.add) else ()
    if terms and all(is_tensor(term) and broadcasts(shape(term), shape(x)) for term in terms):
        # Our add + norm would store a sum that nothing reads.
        is_unread = sole_user(x) and not needs_gradient(norm.result) and not product_and_residual(x)
        is_fused = bool(is_unread) or any(is_fusable(term) and sole_user(term) for term in terms)
    else:
        is_fused = is_fusable(x)
    users = norm.result.users
    # For a weight's gradient Inductor reads the rows again, which costs more than a sum after them.
    is_trained = norm.weight is not None and needs_gradient(norm.weight) and graph.mode.has_grad
    is_residual = is_trained and all(calls(user, aten.add) for user in users)
    if is_fused or (all(map(is_fusable, users)) and not is_residual):
        raise Declined("Inductor fuses it with the elementwise work beside it")
    is_narrowed = any(narrows(user, norm.result) for user in users)
    if dtype(x) != dtype(norm.result) or (
        is_narrowed and not is_read_in_blocks(graph, norm.result)
    ):
        raise Declined("Inductor fuses it with autocast's conversions")

    row_bytes = value(x).element_size() * value(x).shape[-norm.dims :].numel()
    is_known = graph.target.minds_sizes and isinstance(row_bytes, int)
    if is_known and (row_bytes % _PIECE_BYTES or row_bytes > _LONGEST_ROW_BYTES):
        raise Declined("its rows are not a multiple of 16 bytes, or are over 32 KB")
    if not equal(value(x).stride(rank(x) - 1), 1):
        raise Declined("its rows are not contiguous")

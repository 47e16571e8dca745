"""The activations, however they are spelled."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Node

from torch_kernels.ops.activation import (
    GELU,
    GELU_TANH,
    QUICK_GELU,
    QUICK_GELU_SLOPE,
    RELU,
    SILU,
    SQUARED_RELU,
)
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    arguments,
    aten,
    calls,
    dtype,
    equal,
    is_cast,
    is_fusable,
    is_tensor,
    number,
    op_of,
    operands,
    ours,
    shape,
    source,
)
from torch_kernels.rewrite.patterns._rounding import widened_like
from torch_kernels.rewrite.patterns._statistics import square_root


def _sigmoid(x: float) -> float:
    return 0.5 + 0.5 * math.tanh(x / 2)


# All are analytic, so a formula of a few of them cannot match a curve at the probes and leave it
# elsewhere, as one with a clamp could.
_STEPS: dict[Any, Callable[..., float]] = {
    aten.add: lambda a, b, alpha: a + alpha * b,
    aten.sub: lambda a, b, alpha: a - alpha * b,
    aten.rsub: lambda a, b, alpha: b - alpha * a,
    aten.mul: operator.mul,
    aten.div: operator.truediv,
    aten.pow: math.pow,
    aten.neg: operator.neg,
    aten.square: lambda a: a * a,
    aten.tanh: math.tanh,
    aten.erf: math.erf,
    aten.sigmoid: _sigmoid,
}
_CURVES: dict[int, Callable[[float], float]] = {
    GELU: lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    GELU_TANH: lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    SILU: lambda x: x * _sigmoid(x),
    QUICK_GELU: lambda x: x * _sigmoid(QUICK_GELU_SLOPE * x),
}
_PROBES = (-31.0, -3.1, -1.7, -0.6, 0.05, 0.4, 1.1, 2.3, 4.9, 47.0)
# Constants may be written with the digits of a float32, and no fewer.
_TOLERANCE = 1e-7
_LONGEST_CHAIN = 8


def activation_of(node: Node) -> int | None:
    """The code of the activation that a node applies to its first argument."""
    if calls(node, aten.gelu, ours.gelu):
        return GELU if arguments(node)["approximate"] in ("none", False) else GELU_TANH
    if calls(node, ours._activate):
        return int(operands(node)[1])
    return {aten.relu: RELU, aten.silu: SILU}.get(op_of(node))


def spelled_out(graph: Graph, node: Node) -> None:
    """Any formula around this tanh, erf or sigmoid that is a GELU or a SiLU becomes one node."""
    if not calls(node, aten.tanh, aten.erf, aten.sigmoid):
        return
    inputs = list(_chain(node, lambda each: each.all_input_nodes if _is_step(each) else []))
    results = list(_chain(node, lambda each: [user for user in each.users if _is_step(user)]))
    # The longest formula first, so that it takes the casts around it.
    for result in sorted(results, reverse=True):
        for x in sorted(inputs):
            if equal(shape(x), shape(result)) and (code := _curve(result, x)) is not None:
                graph.require("gelu", x)
                if code == SILU:
                    new = graph.call(aten.silu.default, x)
                elif code == QUICK_GELU:
                    new = graph.call(ours._activate.default, x, code)
                else:
                    form = "tanh" if code == GELU_TANH else "none"
                    new = graph.call(aten.gelu.default, x, approximate=form)
                if (fitted := widened_like(graph, new, result)) is not None:
                    graph.replace({result: fitted}, absorbed=[node])
                    return
                graph.discard()


def squared_relu(graph: Graph, node: Node) -> None:
    root = square_root(node) if calls(node, aten.square, aten.pow, aten.mul) else None
    if root is not None and calls(root, aten.relu):
        graph.require("gelu", root)
        new = graph.call(ours._activate.default, source(root), SQUARED_RELU)
        if (fitted := widened_like(graph, new, node)) is not None:
            graph.replace({node: fitted}, absorbed=[root])


def unfused(graph: Graph, node: Node) -> None:
    """Spells out again an activation that no product has taken."""
    if not calls(node, ours._activate):
        return
    x, step = source(node), functools.partial(graph.insert, node, node)
    if activation_of(node) == QUICK_GELU:
        factors = x, step(aten.sigmoid.default, step(aten.mul.Tensor, x, QUICK_GELU_SLOPE))
    else:
        factors = (step(aten.relu.default, x),) * 2
    node.target, node.args = aten.mul.Tensor, factors


def gelu(graph: Graph, node: Node) -> None:
    """A GELU that no product has taken."""
    if not calls(node, aten.gelu):
        return
    graph.require("gelu", node)
    if graph.target.has_inductor and any(map(is_fusable, (source(node), *node.users))):
        raise Declined("Inductor fuses it with the elementwise work beside it")
    is_tanh = activation_of(node) == GELU_TANH
    graph.replace({node: graph.call(ours.gelu.default, source(node), is_tanh)})


def _is_step(node: Node) -> bool:
    return is_cast(node) or (op_of(node) in _STEPS and "rounding_mode" not in arguments(node))


def _chain(start: Node, neighbours: Callable[[Node], list[Node]]) -> Iterator[Node]:
    level, seen = {start}, {start}
    for _ in range(_LONGEST_CHAIN):
        level = {each for node in level for each in neighbours(node) if is_tensor(each)} - seen
        seen |= level
        yield from (node for node in level if dtype(node).is_floating_point)


def _curve(result: Node, x: Node) -> int | None:
    """Which of the curves `result` is, as a function of `x` alone."""

    def evaluate(arg: Any, known: dict[Node, float], depth: int) -> float:
        if is_tensor(arg) and arg in known:
            return known[arg]
        if (constant := number(arg)) is not None:
            return constant
        if depth == 0 or not is_tensor(arg) or arg < x or not _is_step(arg):
            raise ValueError("it depends on more than x")
        if is_cast(arg):
            return evaluate(source(arg), known, depth - 1)
        values = (evaluate(each, known, depth - 1) for each in operands(arg))
        known[arg] = _STEPS[op_of(arg)](*values)
        return known[arg]

    try:
        found = [evaluate(result, {x: probe}, 2 * _LONGEST_CHAIN) for probe in _PROBES]
    except (ArithmeticError, ValueError):  # The curves are defined everywhere.
        return None
    for code, curve in _CURVES.items():
        errors = (abs(y - curve(p)) / abs(p) for y, p in zip(found, _PROBES, strict=True))
        if all(error <= _TOLERANCE for error in errors):
            return code
    return None

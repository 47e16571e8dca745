"""Questions about single nodes. None of them adds a guard on a dynamic size."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from torch_kernels._torch_compat import OpOverload, dynamo_config, unset_fake_temporarily
from torch_kernels.ops._core._registration import register_composite
from torch_kernels.ops.activation import activate
from torch_kernels.rewrite._target import FLOATS

aten = torch.ops.aten
ours = torch.ops.Kernels

# The node of an activation for which ATen has no op. None is left when the pass ends.
register_composite("_activate(Tensor x, int activation) -> Tensor", activate)

RESHAPES = (aten.view, aten.reshape, aten._unsafe_view, aten.flatten, aten.unflatten)

# Factories of a tensor that is one number throughout, and the position of that number.
_FILLS = {torch.tensor: 0, aten.scalar_tensor: 0, aten.full: 1, aten.new_full: 2}


def value(node: Node) -> Any:
    """The fake tensor, or whatever else the tracer saw."""
    return node.meta.get("val", node.meta.get("example_value"))


def is_tensor(arg: Any) -> bool:
    return isinstance(arg, Node) and isinstance(value(arg), Tensor)


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(value(node).shape)


def rank(node: Node) -> int:
    return len(shape(node))


def dtype(node: Node) -> torch.dtype:
    found: torch.dtype = value(node).dtype
    return found


def needs_gradient(node: Node) -> bool:
    # The values of the nodes that we add are computed without autograd.
    return bool(node.meta.get("needs_gradient") or value(node).requires_grad)


def equal(left: Any, right: Any) -> bool:
    """Whether two sizes, or two sequences of them, are always equal."""
    if isinstance(left, Sequence):
        return len(left) == len(right) and all(map(equal, left, right))
    return statically_known_true(left == right)


def broadcasts(sizes: Sequence[Any], target: Sequence[Any]) -> bool:
    pairs = zip(reversed(sizes), reversed(target), strict=False)
    return len(sizes) <= len(target) and all(equal(a, 1) or equal(a, b) for a, b in pairs)


def op_of(arg: Any) -> Any:
    """The operator that a node calls, without its overload. None for any other argument."""
    if not isinstance(arg, Node) or arg.op != "call_function":
        return None
    if isinstance(arg.target, OpOverload) and not _has_out_argument(arg.target):
        return arg.target.overloadpacket
    return arg.target


@functools.cache
def _has_out_argument(op: OpOverload) -> bool:
    return any(each.is_out for each in op._schema.arguments)


def calls(arg: Any, *ops: Any) -> bool:
    return op_of(arg) in ops


def arguments(node: Node) -> dict[str, Any]:
    """All the arguments of an operator, by name and in the order of its schema."""
    assert isinstance(node.target, OpOverload)
    given = iter(node.args)
    return {
        each.name: next(given, node.kwargs.get(each.name, each.default_value))
        for each in node.target._schema.arguments
    }


def operands(node: Node) -> tuple[Any, ...]:
    return tuple(arguments(node).values())


def source(node: Node) -> Node:
    """The first argument of an operator that takes a tensor there."""
    first = node.args[0]
    assert isinstance(first, Node)
    return first


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def size_of(arg: Any) -> Any:
    """An integer argument, which may be symbolic."""
    return value(arg) if isinstance(arg, Node) else arg


def number(arg: Any) -> float | None:
    """A constant, also as a tensor of one element. Dynamo recompiles if a float input changes."""
    if is_tensor(arg) and (rank(arg) > 0 or arg.meta.get("is_written") or needs_gradient(arg)):
        return None
    if calls(arg, aten.zeros, aten.new_zeros):
        return 0.0
    if is_literal(arg):
        constant = getattr(value(source(source(arg))), "constant", None)
        with unset_fake_temporarily():
            return None if constant is None else float(constant)
    if isinstance(arg, Node):
        position = _FILLS.get(op_of(arg))
        if position is not None and len(arg.args) > position:
            filler = number(arg.args[position])
            return filler if filler is None else _stored(filler, dtype(arg))
        arg = value(arg)
    if isinstance(arg, torch.SymFloat) and _is_likely_constant(arg):
        return float(guard_scalar(arg))
    return float(arg) if isinstance(arg, (int, float)) else None


def is_literal(arg: Any) -> bool:
    """Whether a node is the last of torch.export's form of `torch.tensor(...)`."""
    return calls(arg, aten.detach_) and calls(source(arg), aten.lift_fresh_copy)


def _is_likely_constant(arg: torch.SymFloat) -> bool:
    """Under `dynamic=True` every float is an input. Otherwise only one that has changed is."""
    symbols = arg.node.expr.free_symbols
    if arg.node.hint is None or any(symbol.is_integer for symbol in symbols):
        return False
    return not symbols or not dynamo_config.assume_static_by_default


def rounded(filler: float, to: torch.dtype) -> float:
    """What a floating tensor holds in the number's place."""
    with unset_fake_temporarily():
        return torch.tensor(filler, dtype=torch.float64, device="cpu").to(to).item()


def _stored(filler: float, to: torch.dtype) -> float | None:
    if not to.is_floating_point:
        return filler if filler.is_integer() and to != torch.bool else None
    return rounded(filler, to)


def both_orders(arg: Any, op: Any) -> list[tuple[Any, Any]]:
    """The operands of a plain sum or product, either way round. Empty for any other node."""
    if not calls(arg, op) or arguments(arg).get("alpha", 1) != 1:
        return []
    left, right = operands(arg)[:2]
    return [(left, right), (right, left)]


def scaled(arg: Any) -> tuple[Node, float] | None:
    """`(x, c)` if the node is `x * c` for a constant `c`."""
    for x, factor in both_orders(arg, aten.mul):
        if is_tensor(x) and (c := number(factor)) is not None:
            return x, c
    if is_division(arg) and is_tensor(arg.args[0]) and (c := number(arg.args[1])):
        return arg.args[0], 1 / c
    return None


def is_division(arg: Any) -> bool:
    return calls(arg, aten.div) and arguments(arg).get("rounding_mode") is None


def is_cast(arg: Any) -> bool:
    """Between floating dtypes, where it changes nothing in real arithmetic."""
    if not calls(arg, aten.to, aten._to_copy, aten.type_as):
        return False
    before, after = value(source(arg)), value(arg)
    return before.dtype in FLOATS and after.dtype in FLOATS and before.device == after.device


def before_casts(node: Node) -> Node:
    return before_casts(source(node)) if is_cast(node) else node


def before_widening(node: Node) -> Node:
    """The narrowest tensor that has exactly the node's values."""
    if is_cast(node) and torch.promote_types(dtype(source(node)), dtype(node)) == dtype(node):
        return before_widening(source(node))
    return node


def is_last_dim(dim: int, node: Node) -> bool:
    return dim in (-1, rank(node) - 1)


def columns_of(node: Node) -> tuple[Node, int, int] | None:
    """`(x, start, step)` if the node is a slice, or a piece of a split, of x's last dimension."""
    if calls(node, aten.slice):
        x, dim, start, _, step = operands(node)
        start, step = 0 if start is None else size_of(start), size_of(step)
        if is_last_dim(dim, x) and isinstance(step, int):
            return x, start + shape(x)[-1] if statically_known_true(start < 0) else start, step
    if calls(node, operator.getitem):
        split, index = source(node), node.args[1]
        if calls(split, aten.split, aten.chunk, aten.split_with_sizes):
            x, _, dim = operands(split)
            if is_last_dim(dim, x):
                return x, sum(piece.shape[-1] for piece in value(split)[:index]), 1
    return None


def is_fusable(arg: Any) -> bool:
    """Whether Inductor would compute the node inside the kernel of a neighbour."""
    if calls(arg, aten.dropout):
        return bool(operands(arg)[2] and operands(arg)[1])
    if calls(arg, aten.to, aten.type_as, aten.embedding, aten.cat, aten.gelu, ours._activate):
        return True
    return isinstance(getattr(arg, "target", None), OpOverload) and (
        torch.Tag.pointwise in arg.target.tags
    )

"""What the CPU's and the GPU's schedules share: the order of axes, and register tiles."""

import itertools
from collections.abc import Mapping, Sequence

from tvm_bridge.loops._expressions import ONE, Expr, Type, apply, coefficient, constant, counter
from tvm_bridge.loops._statements import Block, Define, Nest, Statement, loads_in, stores_in
from tvm_bridge.loops.codegen._registers import Axes
from tvm_bridge.loops.frontend._hints import Hints
from tvm_bridge.loops.frontend._parse import loop_name


def ordered_axes(nest: Nest, hints: Hints) -> Axes:
    """The axis along which most accesses are contiguous comes last."""
    elements = 2 * stores_in(nest.body) + list(dict.fromkeys(loads_in(nest.body)))

    def merit(position: int) -> tuple[bool, int, int]:
        axis = nest.axes[position][0]
        count = sum(is_contiguous(element, axis) for element in elements)
        return loop_name(axis) == hints.vectorize, count, position

    last = max(range(len(nest.axes)), key=merit)
    return (*nest.axes[:last], *nest.axes[last + 1 :], nest.axes[last])


def is_contiguous(element: Expr, axis: Expr) -> bool:
    if not element.args or not element.args[-1].is_static:
        return False
    *others, last = element.args
    return coefficient(last, axis) == ONE and not any(axis in index.leaves for index in others)


def by_axis(nest: Nest, sizes: Sequence[int] | None) -> dict[Expr, int]:
    """A hint's sizes, which belong to the last axes."""
    return {axis: x for (axis, _), x in zip(nest.axes[::-1], (sizes or ())[::-1], strict=False)}


def derived(axis: Expr, role: str) -> Expr:
    return counter(f"{axis.data}_{role}")


def quotient(value: Expr, divisor: Expr) -> Expr:
    """Of a value that is not negative and a positive divisor."""
    return apply("udiv", Type.INT, value, divisor)


def tile_count(extent: Expr, tile: int) -> Expr:
    return quotient(extent + (tile - 1), constant(tile))


def split_number(number: Expr, digits: Sequence[tuple[Expr, Expr]]) -> Block:
    """Defines each digit's counter, given its base. The last varies fastest; the first is open."""
    statements: list[Statement] = []
    for digit, base in digits[:0:-1]:
        rest = derived(digit, "rest")
        statements += [Define(rest, quotient(number, base)), Define(digit, number - rest * base)]
        number = rest
    return (*statements, Define(digits[0][0], number))


def lanes_of(per_thread: Mapping[Expr, int]) -> list[dict[Expr, Expr]]:
    """The counters of each iteration in a register tile, from those of its first."""
    choices = [[(x, x + i) for i in range(count)] for x, count in per_thread.items() if count > 1]
    return list(map(dict, itertools.product(*choices)))

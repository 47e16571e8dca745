"""What the CPU's and the GPU's schedules share: the order of axes, and register tiles."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from tvm_bridge.loops._expressions import (
    ONE,
    ZERO,
    Expr,
    Type,
    apply,
    coefficient,
    constant,
    counter,
    load,
    maximum,
    size,
    wide,
)
from tvm_bridge.loops._statements import (
    Axes,
    Block,
    Define,
    Nest,
    Program,
    Statement,
    Store,
    loads_in,
    owner_of,
    stores_in,
)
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


def iterations(axes: Axes) -> Expr:
    """Without a tensor that has as many elements, it may be beyond the type of indices."""
    return functools.reduce(Expr.__mul__, (maximum(wide(extent), 0) for _, extent in axes))


def flat_index(indices: Sequence[Expr], lengths: Sequence[Expr]) -> Expr:
    number = ZERO
    for index, length in zip(indices, lengths, strict=True):
        number = number * length + index
    return number


def for_each_element(
    program: Program, tensor: str, body: Callable[[Sequence[Expr]], Iterable[Statement]]
) -> Nest:
    """`body` takes the indices."""
    rank = next(x.rank for x in program.parameters if x.name == owner_of(tensor))
    axes = tuple((counter(f"{tensor}.{i}_0"), size(tensor, i)) for i in range(rank or 0))
    return Nest(axes or ((counter(f"{tensor}_0"), ONE),), tuple(body([x for x, _ in axes])))


def filled(program: Program, tensor: str, value: Expr) -> Nest:
    return for_each_element(program, tensor, lambda x: [Store(load(tensor, value.type, x), value)])


def lanes_of(per_thread: Mapping[Expr, int]) -> list[dict[Expr, Expr]]:
    """The counters of each iteration in a register tile, from those of its first."""
    choices = [[(x, x + i) for i in range(count)] for x, count in per_thread.items() if count > 1]
    return list(map(dict, itertools.product(*choices)))

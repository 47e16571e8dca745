"""A program of fixed sizes as tensor expressions, the form that MetaSchedule can schedule."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import te, tirx

from tvm_bridge.loops._expressions import (
    FALSE,
    TRUE,
    Expr,
    Type,
    all_of,
    apply,
    at_most,
    cast,
    constant,
    counter,
    equal,
    less,
    load,
    substitute,
    terms,
)
from tvm_bridge.loops._liveness import locals_assigned, locals_needed
from tvm_bridge.loops._statements import (
    Assign,
    Axes,
    Block,
    If,
    Loop,
    Nest,
    Program,
    Store,
    loads_in,
)
from tvm_bridge.loops.codegen._arithmetic import DTYPES, Arithmetic, number, storage_of
from tvm_bridge.loops.codegen._emit import identifier
from tvm_bridge.loops.codegen._registers import offset_of
from tvm_bridge.loops.codegen._scalars import protect
from tvm_bridge.loops.codegen._wide_sums import SHORT_SUM

# MetaSchedule knows only plain sums, and there is no wider type for these.
_MAX_FLOAT64_TERMS = 4096

_Locals = dict[Expr, Expr]
_ARITHMETIC = Arithmetic(lambda value: value, lambda node, left, right: node(left, right))


class NotExpressibleError(Exception):
    """The message says what stands in the way."""


class TensorExpressions:
    """
    Attributes:
        before: A placeholder for each tensor.
        after: What each tensor is at the end.
    """

    def __init__(self, program: Program, shapes: Mapping[str, Sequence[int]]) -> None:
        self._program, self._shapes = program, shapes
        self.before = {
            name: te.placeholder(
                _sizes(shape), storage_of(program.dtype_of(name)), identifier(name)
            )
            for name, shape in shapes.items()
        }
        self.after = dict(self.before)
        self._sums: dict[str, Any] = {}
        for statement in program.body:
            if not isinstance(statement, Nest) or not all(x.is_constant for _, x in statement.axes):
                raise NotExpressibleError("has code outside independent loops")
            self._nest(statement)

    def _nest(self, nest: Nest) -> None:
        values: _Locals = {}
        stores: list[Store] = []
        for statement in nest.body:
            if {x.tensor for x in loads_in([statement])} & {x.element.tensor for x in stores}:
                raise NotExpressibleError("reads a tensor after storing to it in one iteration")
            if isinstance(statement, Loop):
                self._sum(statement, nest.axes, values)
            elif isinstance(statement, Store):
                stores.append(Store(statement.element, substitute(statement.value, values)))
            else:
                _run((statement,), values)
        updated = dict(self.after)
        for store in stores:
            name = store.element.tensor
            updated[name] = self._stored(store, nest.axes, updated[name])
        self.after = updated

    def _sum(self, loop: Loop, axes: Axes, values: _Locals) -> None:
        chain = [loop]
        while len(chain[-1].body) == 1 and isinstance(inner := chain[-1].body[0], Loop):
            chain.append(inner)
        body = chain[-1].body
        carried = locals_needed(body) & locals_assigned(body)
        if len(carried) != 1 or not all(each.extent.is_constant for each in chain):
            raise NotExpressibleError("has an inner loop that is not one sum of fixed length")
        (total,) = carried
        inside = values | {total: total}
        _run(body, inside)
        term = _summand(inside[total], total)
        length = math.prod(max(each.extent.data, 0) for each in chain)
        if term.type is Type.FLOAT32:
            term = cast(term, Type.FLOAT64) if length > SHORT_SUM else term
        elif term.type is not Type.INT and length > _MAX_FLOAT64_TERMS:
            raise NotExpressibleError(f"has a float64 sum of over {_MAX_FLOAT64_TERMS} terms")

        def compute(*indices: Any) -> Any:
            steps = {
                x.counter: te.reduce_axis(tuple(_sizes([0, max(x.extent.data, 0)])), f"k{i}")
                for i, x in enumerate(chain)
            }
            counters = dict(zip((axis for axis, _ in axes), indices, strict=True))
            counters |= {each: step.var for each, step in steps.items()}
            return te.sum(protect(self._translate(term, counters)), axis=list(steps.values()))

        name = f".sum{len(self._sums)}"
        self._sums[name] = te.compute(_sizes([x.data for _, x in axes]), compute, identifier(name))
        initial = values[total]
        for each in locals_assigned(body):
            values.pop(each, None)
        values[total] = initial + cast(load(name, term.type, dict(axes)), total.type)

    def _stored(self, store: Store, axes: Axes, old: Any) -> Any:
        name, extents = store.element.tensor, dict(axes)
        places = [counter(f"place{i}") for i in range(len(store.element.args))]
        inverse, inside = {}, []
        for place, index, length in zip(
            places, store.element.args, self._shapes[name], strict=True
        ):
            start = constant(offset_of(index))
            if (axis := index - start) in extents and axis not in inverse:
                inverse[axis], end = place - start, extents[axis] + start
                inside += [at_most(start, place), TRUE if end.data == length else less(place, end)]
            elif index.is_constant:
                inside.append(equal(place, index))
            else:
                raise NotExpressibleError(
                    f"stores to {name} at an index that is not `i + constant`"
                )

        def compute(*indices: Any) -> Any:
            counters = dict(zip(places, indices, strict=True))
            value = self._translate(substitute(store.value, inverse), counters)
            new = _ARITHMETIC.to_storage(value, self._program.dtype_of(name))
            if (condition := all_of(inside)) == TRUE:
                return new
            return tirx.if_then_else(self._translate(condition, counters), new, old(*indices))

        shape = _sizes(self._shapes[name])
        return te.compute(shape, lambda *at: protect(compute(*at)), f"{old.op.name}_new")

    def _translate(self, node: Expr, counters: Mapping[Expr, Any]) -> Any:
        def inner(arg: Expr) -> Any:
            return self._translate(arg, counters)

        match node.op:
            case "constant":
                return number(node.data, DTYPES[node.type])
            case "counter":
                return counters[node]
            case "local":
                raise NotExpressibleError("uses a local of a sum's loop after it")
            case "sum":
                return sum(
                    functools.reduce(tirx.Mul, map(inner, monomial), number(factor, "int64"))
                    for monomial, factor in terms(node).items()
                )
            case "load" if node.tensor in self._sums:
                return self._sums[node.tensor](*map(inner, node.args))
            case "load":
                return self._load(node, counters)
            case "select":
                return tirx.if_then_else(*map(inner, node.args))
            case "and" | "or" if node.args[1].has_load:
                first, second = node.args
                arms = (second, FALSE) if node.op == "and" else (TRUE, second)
                return tirx.if_then_else(*map(inner, (first, *arms)))
        return _ARITHMETIC.apply(node, list(map(inner, node.args)), may_overflow=not node.is_static)

    def _load(self, element: Expr, counters: Mapping[Expr, Any]) -> Any:
        stored = self.after[element.tensor](*(self._translate(x, counters) for x in element.args))
        places = zip(element.args, self._shapes[element.tensor], element.data[1], strict=True)
        inside = all_of(
            all_of([at_most(constant(0), index), less(index, constant(length))])
            for index, length, is_unsure in places
            if is_unsure
        )
        if inside != TRUE:
            zero = number(0, storage_of(self._program.dtype_of(element.tensor)))
            stored = tirx.if_then_else(self._translate(inside, counters), stored, zero)
        return _ARITHMETIC.from_storage(
            stored, self._program.dtype_of(element.tensor), element.type
        )


def _sizes(shape: Sequence[int]) -> list[Any]:
    return [number(length, "int64") for length in shape]


def _run(block: Block, values: _Locals) -> None:
    """Updates each local's value, as an expression without locals."""
    for statement in block:
        if isinstance(statement, Assign):
            values[statement.local] = substitute(statement.value, values)
        elif isinstance(statement, If):
            condition, taken, other = (
                substitute(statement.condition, values),
                {**values},
                {**values},
            )
            _run(statement.body, taken)
            _run(statement.orelse, other)
            for each in taken.keys() & other.keys():
                if taken[each] is not other[each]:
                    values[each] = apply("select", each.type, condition, taken[each], other[each])
        else:
            raise NotExpressibleError("has a store or a loop inside a condition or a sum")


def _summand(value: Expr, total: Expr) -> Expr:
    if value == total:
        return constant(0, total.type)
    if value.op == "select" and total not in value.args[0].leaves:
        arms = (_summand(arm, total) for arm in value.args[1:])
        return apply("select", value.type, value.args[0], *arms)
    if value.op == "add" and total.type is not Type.BOOL:
        for running, term in value.args, value.args[::-1]:
            if total not in term.leaves:
                return term if running == total else _summand(running, total) + term
    raise NotExpressibleError("has an inner loop that is not a sum")

"""Keeps the error of a sum from growing with its length.

A float32 total is held in float64, and a float64 one as a pair of a value and its residual. A
total in a tensor has its residual in a second tensor. Most terms first meet in short plain sums,
so that little of the work is wide.
"""

import dataclasses
import itertools
from collections.abc import Iterator

from tvm_bridge.loops._expressions import (
    FALSE,
    ONE,
    Expr,
    Type,
    all_of,
    apply,
    at_most,
    cast,
    constant,
    equal,
    is_finite,
    load,
    local,
    select,
    substitute,
)
from tvm_bridge.loops._liveness import locals_needed, locals_read
from tvm_bridge.loops._statements import (
    Assign,
    Block,
    If,
    Loop,
    Nest,
    Program,
    Statement,
    Store,
    axes_of,
    blocks_of,
    contains,
    guarded,
    is_planned,
    item_size,
    owner_of,
    substitute_in,
    temporaries_in,
    temporary,
    walk,
    with_blocks,
)
from tvm_bridge.loops.analysis._sums import (
    Holder,
    added_operands,
    addends,
    holder_of,
    sums_of,
    updates,
)
from tvm_bridge.loops.codegen._tiles import derived, filled

# Up to this many terms, a plain sum is accurate enough.
SHORT_SUM = 64
_CHUNK = 32

# A value, and what it lacks if that is tracked.
_Pair = tuple[Expr, Expr | None]


def with_wide_sums(program: Program, block: Block) -> Block:
    """`block` is the program's, after its elements were promoted to locals."""
    numbers = itertools.count()

    def visit(inner: Block, done: set[Holder]) -> Iterator[Statement]:
        for statement in inner:
            if is_planned(statement):
                yield statement
                continue
            # A nest's accumulators are its scheduler's to widen.
            nests = (x for x in walk([statement]) if isinstance(x, Nest))
            own = {x for nest in nests for each in nest.accumulators for x in each.state}
            sums = sums_of(statement) - done - own if isinstance(statement, Loop) else set()
            outer = done | sums
            loop = with_blocks(statement, lambda x: visit(x, outer))  # noqa: B023
            yield from _versions(program, (loop,), sums, numbers) if sums else [loop]

    block = tuple(visit(block, set()))
    residuals = [x for x in temporaries_in(block) if x == _residual_name(owner_of(x))]
    zeros = (filled(program, each, constant(0, Type.FLOAT64)) for each in residuals)
    return (*zeros, *_clearing_residuals(block, list(map(owner_of, residuals))))


def widened(program: Program, loop: Loop, totals: set[Expr]) -> Block:
    """The loop, with a wide sum for each of those locals."""
    return _Adder(program, {*totals}, {}, itertools.count(), is_wide=True).rewrite((loop,))


def _versions(program: Program, region: Block, sums: set[Holder], numbers: Iterator[int]) -> Block:
    """Code for when the sums turn out short, and for when they do not."""
    steps = [(place, value) for place, value in updates(region) if holder_of(place) in sums]
    rounded = {place: value.data for place, value in steps if value.op == "as_stored"}
    counts = list(_term_counts(region, sums))
    bound = {counter for statement in walk(region) for counter, _ in axes_of(statement)}
    loses_bits = any(
        item_size(program.dtype_of(place.tensor)) < (4 if place.type is Type.FLOAT32 else 8)
        for place, _ in steps
        if place.op == "load"
    )
    is_short = FALSE
    if not loses_bits and all(x.is_static and x.leaves.isdisjoint(bound) for x in counts):
        is_short = all_of(at_most(count, constant(SHORT_SUM)) for count in counts)

    in_locals = {each for each in sums if isinstance(each, Expr)}
    short = _Adder(program, {*in_locals}, rounded, numbers, is_wide=False)
    wide = _Adder(program, sums, rounded, numbers, is_wide=True)
    long = wide.rewrite(tuple(_in_chunks(region, in_locals)))
    return guarded(is_short, short.rewrite(region) if rounded else region, long)


def _term_counts(block: Block, sums: set[Holder]) -> Iterator[Expr]:
    """How often each update runs. The factors are capped, so that no product overflows."""

    def capped(count: Expr) -> Expr:
        return apply("min", Type.INT, count, constant(SHORT_SUM + 1))

    for statement in block:
        inner = {x: None for each in blocks_of(statement) for x in _term_counts(each, sums)}
        if isinstance(statement, Loop):
            extent = statement.extent
            yield from (extent if x == ONE else capped(extent) * capped(x) for x in inner)
        elif blocks_of(statement):
            yield from inner
        elif any(holder_of(place) in sums for place, _ in updates((statement,))):
            yield ONE


def _in_chunks(block: Block, totals: set[Expr]) -> Iterator[Statement]:
    """Innermost loops that only add to a total add to a part of it instead."""
    for statement in block:
        if (
            not isinstance(statement, Loop)
            or statement.until
            or contains(statement.body, Loop | Nest)
        ):
            yield with_blocks(statement, lambda inner: _in_chunks(inner, totals))
            continue
        parts = {
            total: local(f"{total.data}_part", total.type)
            for total in sorted(totals, key=repr)
            if _only_grows(total, statement.body)
        }
        if not parts:
            yield statement
            continue
        starts = [Assign(part, constant(-0.0, part.type)) for part in parts.values()]
        ends = [Assign(total, total + part) for total, part in parts.items()]
        body = tuple(_adding_to(statement.body, parts))
        extent = statement.extent
        if extent.is_constant and extent.data <= _CHUNK:
            yield from starts
            yield dataclasses.replace(statement, body=body)
            yield from ends
            continue
        chunk, term = (derived(statement.counter, role) for role in ("chunk", "term"))
        body = substitute_in(body, {statement.counter: chunk * _CHUNK + term})
        length = apply("min", Type.INT, extent - chunk * _CHUNK, constant(_CHUNK))
        count = apply("floordiv", Type.INT, extent + (_CHUNK - 1), constant(_CHUNK))
        yield Loop(chunk, count, (*starts, Loop(term, length, body), *ends))


def _only_grows(total: Expr, block: Block) -> bool:
    """Whether the block adds terms to it, and has no other use for it."""

    def has_it_once(value: Expr) -> bool:
        having = [arg for arg in value.args if total in arg.leaves]
        if value.op == "select":
            return total not in value.args[0].leaves and all(map(has_it_once, value.args[1:]))
        is_passed_on = len(having) == 1 and having[0] in added_operands(value)
        return value == total or (is_passed_on and has_it_once(having[0]))

    uses = [x for x in walk(block) if total in (getattr(x, "local", None), *locals_read(x))]
    return bool(uses) and all(
        isinstance(x, Assign) and x.local == total and has_it_once(x.value) for x in uses
    )


def _adding_to(block: Block, parts: dict[Expr, Expr]) -> Iterator[Statement]:
    for statement in block:
        if isinstance(statement, Assign) and statement.local in parts:
            value = statement.value
            value = value.args[0] if value.op == "as_stored" else value
            yield Assign(parts[statement.local], substitute(value, parts))
        else:
            yield with_blocks(statement, lambda inner: _adding_to(inner, parts))


def _residual_name(tensor: str) -> str:
    """It has what rounding took from each element."""
    return temporary(tensor, "residual", "float64")


def _residual_of(element: Expr) -> Expr:
    return load(_residual_name(element.tensor), Type.FLOAT64, element.args, element.data[1])


def _clearing_residuals(block: Block, tensors: list[str]) -> Iterator[Statement]:
    """A store that is no step of a sum leaves nothing over."""
    for before, statement in zip((None, *block), block, strict=False):
        if isinstance(statement, Store) and statement.element.tensor in tensors:
            residual = _residual_of(statement.element)
            if not (isinstance(before, Store) and before.element == residual):
                yield Store(residual, constant(0, Type.FLOAT64))
        yield with_blocks(statement, lambda inner: _clearing_residuals(inner, tensors))


def _as_stored(value: Expr, dtype: str) -> Expr:
    return Expr("as_stored", value.type, [value], dtype)


@dataclasses.dataclass
class _Adder:
    """Rewrites the updates of `sums`. Each holder also keeps its rounded value, for other readers.

    Attributes:
        rounded: The dtype of each local that stands for a half-precision element.
        is_wide: False only keeps those from being rounded between two additions.
    """

    program: Program
    sums: set[Holder]
    rounded: dict[Expr, str]
    numbers: Iterator[int]
    is_wide: bool

    def rewrite(self, region: Block) -> Block:
        starts: list[Statement] = []
        for each in sorted(locals_needed(region) & self.sums, key=repr):
            value, residual = self._twins(each)
            starts.append(Assign(value, cast(each, value.type)))
            starts += [Assign(residual, constant(0, residual.type))] if residual else []
        return (*starts, *self._block(region))

    def _twins(self, total: Expr) -> _Pair:
        type, has_residual = self._format(total)
        residual = local(f"{total.data}_residual", type) if has_residual else None
        return local(f"{total.data}_exact{type:d}", type), residual

    def _format(self, place: Expr) -> tuple[Type, bool]:
        if not self.is_wide:
            return place.type, False
        return Type.FLOAT64, place.type is not Type.FLOAT32

    def _block(self, block: Block) -> Block:
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, Assign) and statement.local in self.sums:
                self._assign(statement, result)
            elif (
                isinstance(statement, Store)
                and statement.element.tensor in self.sums
                and not statement.atomic
            ):
                self._store(statement, result)
            else:
                result.append(with_blocks(statement, self._block))
        return tuple(result)

    def _assign(self, statement: Assign, code: list[Statement]) -> None:
        total, twins = statement.local, self._twins(statement.local)
        self._set(twins, self._evaluate(statement.value, *self._format(total), code), code)
        value = cast(twins[0], total.type)
        if total in self.rounded:
            value = _as_stored(value, self.rounded[total])
        code.append(Assign(total, value))

    def _store(self, statement: Store, code: list[Statement]) -> None:
        element = statement.element
        value, residual = self._evaluate(statement.value, *self._format(element), code)
        value = self._hold(value, code)
        dtype = self.program.dtype_of(element.tensor)
        stored = self._hold(_as_stored(cast(value, element.type), dtype), code)
        rest = value - cast(stored, value.type)
        rest = rest + residual if residual else rest
        # A total beyond the dtype's range may yet come back, so the residual takes all of it.
        code.append(Store(_residual_of(element), select(is_finite(stored), rest, value)))
        code.append(Store(element, stored))

    def _evaluate(self, node: Expr, type: Type, as_pair: bool, code: list[Statement]) -> _Pair:
        """Its additions are made in `type`. Appends to `code` what must run first."""
        if self.sums.isdisjoint(map(holder_of, addends(node))):
            return cast(node, type), None
        if node.op in ("local", "load"):
            value, residual = self._twins(node) if node.op == "local" else self._load(node, code)
            if residual and not as_pair:
                value, residual = value + residual, None
            return cast(value, type), residual
        if node.op in ("cast", "as_stored"):
            return self._evaluate(node.args[0], type, as_pair, code)
        if node.op == "select":
            result = self._new(type), self._new(type) if as_pair else None
            arms: list[list[Statement]] = [[], []]
            for arm, branch in zip(node.args[1:], arms, strict=True):
                self._set(result, self._evaluate(arm, type, as_pair, branch), branch)
            code.append(If(node.args[0], *map(tuple, arms)))
            return result

        left, right = node.args[-1 if node.op == "call" else 0], node.args[1]
        if node.op == "call":
            right = cast(node.args[0], type) * cast(right, type)
        a, b = (self._evaluate(x, type, as_pair, code) for x in (left, right))
        if node.op == "sub":
            b = -b[0], b[1] and -b[1]
        return self._add_pairs(a, b, code) if as_pair else (a[0] + b[0], None)

    def _load(self, element: Expr, code: list[Statement]) -> _Pair:
        value = self._hold(cast(element, Type.FLOAT64), code)
        residual, zero = self._hold(_residual_of(element), code), constant(0, Type.FLOAT64)
        if self.program.dtype_of(element.tensor) == "float64":
            return value, select(is_finite(value), residual, zero)
        is_a_part = apply("or", Type.BOOL, is_finite(value), equal(residual, zero))
        return select(is_a_part, value, zero) + residual, None

    def _add_pairs(self, first: _Pair, second: _Pair, code: list[Statement]) -> _Pair:
        """Knuth's two-sum gives the error of an addition, which then joins the residuals."""
        a, b = (self._hold(value, code) for value, _ in (first, second))
        rough = self._hold(a + b, code)
        from_b = self._hold(rough - a, code)
        error = (a - (rough - from_b)) + (b - from_b)
        error = self._hold(sum(filter(None, (first[1], second[1])), error), code)
        value = self._hold(select(is_finite(error), rough + error, rough), code)
        residual = self._hold(error - (value - rough), code)
        return value, select(is_finite(residual), residual, constant(0, value.type))

    def _set(self, targets: _Pair, values: _Pair, code: list[Statement]) -> None:
        code.append(Assign(targets[0], values[0]))
        if targets[1]:
            code.append(Assign(targets[1], values[1] or constant(0, targets[1].type)))

    def _hold(self, value: Expr, code: list[Statement]) -> Expr:
        held = self._new(value.type)
        code.append(Assign(held, value))
        return held

    def _new(self, type: Type) -> Expr:
        return local(f"sum_s{next(self.numbers)}", type)

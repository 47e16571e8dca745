"""Scatters on a GPU: `out[index[i]] += v` and its minimum and maximum, by atomics.

They go to a temporary of 64 bits where the tensor's own type has none, or would lose digits.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tvm_bridge.loops._accumulators import neutral
from tvm_bridge.loops._expressions import (
    ONE,
    ZERO,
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
    low_bits,
    maximum,
    minimum,
    negation,
    shifted,
    wide,
)
from tvm_bridge.loops._statements import (
    SCRATCH,
    Block,
    Check,
    If,
    Loop,
    Nest,
    Program,
    Statement,
    Store,
    atomics_in,
    guarded,
    loads_in,
    owner_of,
    temporaries_in,
    temporary,
    walk,
    with_stores,
    without,
)
from tvm_bridge.loops.analysis._dependences import shared_tensors
from tvm_bridge.loops.analysis._endless import needs_its_checks
from tvm_bridge.loops.analysis._reductions import restart
from tvm_bridge.loops.analysis._updates import (
    as_update,
    reads_what_it_stored,
    with_plain_extrema,
)
from tvm_bridge.loops.codegen._columns import columns_of, with_one_column
from tvm_bridge.loops.codegen._exact_sums import ExactSum
from tvm_bridge.loops.codegen._parts import Scratch, word
from tvm_bridge.loops.codegen._registers import Registers
from tvm_bridge.loops.codegen._sorted_sums import SortedSum, can_sort
from tvm_bridge.loops.codegen._tiles import filled, for_each_element, iterations

_ATOMIC_TYPES = {
    "int32": Type.INT,
    "int64": Type.INT,
    "float32": Type.FLOAT32,
    "float64": Type.FLOAT64,
}
# An element of float32 takes up to so many terms itself. They are counted in a table of hashes.
_FEW_TERMS, _HASH_BITS = 256, 16
_GOLDEN_RATIO = 0x9E3779B1
# A block passes over so many elements while one thread runs an iteration.
_ELEMENTS_FOR_ITERATION = 512


def neutral_in(op: str, dtype: str) -> Expr:
    if dtype == "int32" and op != "add":
        return constant(int(np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min))
    return neutral(op, _ATOMIC_TYPES[dtype])


def is_gate(statement: Statement) -> bool:
    """Whether it chooses among nests by a word that an earlier kernel has stored."""
    if not isinstance(statement, If) or [x.tensor for x in statement.condition.loads()] != [
        SCRATCH
    ]:
        return False
    nests = [*statement.body, *statement.orelse]
    return all(isinstance(x, Nest) and all(y.is_static for _, y in x.axes) for x in nests)


def with_atomics(loop: Loop, *, only_from_data: bool) -> Loop | None:
    """With atomics on the tensors that its iterations share. None unless those are only updated."""
    loop = dataclasses.replace(loop, body=with_plain_extrema(loop.body))
    loops = [x for x in walk([loop]) if isinstance(x, Loop)]
    shared = {tensor for each in loops for tensor in shared_tensors(each, each.counter)}
    stores = [x for x in walk(loop.body) if isinstance(x, Store) and x.element.tensor in shared]
    if not stores or (only_from_data and all(y.is_static for x in stores for y in x.element.args)):
        return None
    ops: dict[str, str] = {}
    atomics: dict[Store, Block] = {}
    for store in stores:
        update = as_update(store.element, store.value)
        if not update or update.op not in ("add", "min", "max") or update.term.type is Type.BOOL:
            return None
        if ops.setdefault(store.element.tensor, update.op) != update.op:
            return None
        atomics[store] = (dataclasses.replace(store, value=update.term, atomic=update.op),)
    body = with_stores(loop.body, lambda store: atomics.get(store, (store,)))
    if any(x.tensor in shared for x in loads_in(body)) or reads_what_it_stored(body):
        return None
    return dataclasses.replace(loop, body=body)


def _changed(nest: Nest, change: Callable[[Store], Iterable[Statement]]) -> Nest:
    return dataclasses.replace(nest, body=with_stores(nest.body, change))


class Scatters:
    """With `is_ordered`, no result depends on the order of the atomics."""

    def __init__(self, program: Program, scratch: Scratch, *, is_ordered: bool) -> None:
        self._program, self._scratch, self._is_ordered = program, scratch, is_ordered

    def code(self, nest: Nest, *, is_repeated: bool, is_on_host: bool) -> Block:
        """With `is_repeated`, a loop around it may give any element many terms."""
        targets = {each.element.tensor: each for each in atomics_in(nest.body)}
        sums = {x: y for x, y in targets.items() if y.atomic == "add" and y.element.type > Type.INT}
        is_narrow_sum = any(x.element.type is not Type.FLOAT64 for x in sums.values())
        if self._is_ordered and is_narrow_sum and is_on_host and not is_repeated:
            columns = columns_of(nest, set(sums))
            if can_sort(nest, columns):
                return (SortedSum(nest, columns, self._scratch, Registers(self._program)).code(),)
        exact = {
            x: ExactSum(self._program, y.element)
            for x, y in sums.items()
            if self._is_ordered or y.element.type is Type.FLOAT64
        }
        narrow = {
            x for x in targets if self._program.dtype_of(x) not in _ATOMIC_TYPES
        } - exact.keys()
        singles = sums.keys() - exact.keys() - narrow

        def through(tensors: set[str]) -> Block:
            return self._through_temporaries(nest, [targets[x] for x in sorted(tensors)], exact)

        may_survey = singles and not nest.accumulators and not is_repeated
        survey = self._survey(nest, singles) if may_survey else None
        if survey is None:
            return through(narrow | singles)
        return (*survey[0], If(survey[1], through(narrow | singles), through(narrow)))

    def repays(self, nest: Nest, code: Block) -> Expr:
        """Whether the nest is long enough for the passes over the temporaries of its code."""
        most = iterations(nest.axes) * _ELEMENTS_FOR_ITERATION
        owners = dict.fromkeys(map(owner_of, temporaries_in(code)))
        return all_of(at_most(self._elements(each), most) for each in owners)

    def _elements(self, tensor: str) -> Expr:
        return iterations(filled(self._program, tensor, ZERO).axes)

    def _through_temporaries(
        self, nest: Nest, models: Sequence[Store], exact: Mapping[str, ExactSum]
    ) -> Block:
        program, starts, ends, places = self._program, [], [], {}
        for model in models:
            element, op = model.element, str(model.atomic)
            dtype = "int64" if element.type is Type.INT else "float64"
            name, start = temporary(element.tensor, op, dtype), neutral_in(op, dtype)
            places[element.tensor] = name, start.type
            starts.append(filled(program, name, start))
            ends.append(for_each_element(program, name, _folding(element, name, op, start)))

        def redirect(store: Store) -> Block:
            element, value = store.element, store.value
            if element.tensor in exact:
                return exact[element.tensor].add(store)
            if element.tensor in places:
                name, type = places[element.tensor]
                element, value = load(name, type, element.args, element.data[1]), cast(value, type)
            elif store.atomic in ("min", "max") and program.dtype_of(element.tensor) == "int32":
                value = minimum(
                    maximum(value, neutral_in("max", "int32")), neutral_in("min", "int32")
                )
            return (dataclasses.replace(store, element=element, value=value),)

        def measure(store: Store) -> Block:
            return (
                exact[store.element.tensor].measure(store) if store.element.tensor in exact else ()
            )

        first_pass = (_changed(nest, measure), *restart(nest)) if exact else ()
        return (
            *starts,
            *(x for each in exact.values() for x in each.start()),
            *first_pass,
            _changed(nest, redirect),
            *ends,
            *(each.finish() for each in exact.values()),
        )

    def _survey(self, nest: Nest, tensors: set[str]) -> tuple[Block, Expr] | None:
        """Code that reads only indices, and the condition that an element has many terms."""
        if needs_its_checks(nest.body) or not all(x.is_static for _, x in nest.axes):
            return None
        table, flag = self._scratch.reserve(2**_HASH_BITS), word(self._scratch.reserve())

        def count(store: Store) -> Block:
            if store.element.tensor not in tensors:
                return ()
            hashed = wide(ZERO)
            for index in store.element.args:
                hashed = (hashed + index) * _GOLDEN_RATIO
            hashed = shifted(hashed, _HASH_BITS)
            slot = low_bits(hashed, _HASH_BITS)
            hits = word(slot + table)
            return (If(at_most(hits, constant(_FEW_TERMS)), (Store(hits, ONE, atomic="add"),)),)

        # What follows a loop that is cut short may fail a check that it otherwise passes.
        unchecked = without([_changed(nest, count)], lambda x: isinstance(x, Check))
        (counting,) = with_one_column(unchecked, columns_of(nest, tensors))
        assert isinstance(counting, Nest)
        slot = counter("slot_0")
        slots = ((slot, constant(2**_HASH_BITS)),)
        is_many = less(constant(_FEW_TERMS), word(table + slot))
        survey = (
            Nest(((slot, constant(2**_HASH_BITS + 1)),), (Store(word(table + slot), ZERO),)),
            counting,
            Nest(slots, (If(is_many, (Store(flag, ONE),)),)),
        )
        rooms = map(self._elements, sorted(tensors))
        loads = (counting, wide(constant(2**_HASH_BITS))), *((nest, room) for room in rooms)
        may_be_few = all_of(less(iterations(x.axes), y * (_FEW_TERMS // 2)) for x, y in loads)
        code = guarded(may_be_few, survey, [Nest(((slot, ONE),), (Store(flag, ONE),))])
        return code, negation(equal(flag, ZERO))


def _folding(element: Expr, name: str, op: str, start: Expr) -> Callable[[Sequence[Expr]], Block]:
    def fold(indices: Sequence[Expr]) -> Block:
        own, term = load(element.tensor, element.type, indices), load(name, start.type, indices)
        value = cast(apply(op, term.type, cast(own, term.type), term), own.type)
        return (If(negation(equal(term, start)), (Store(own, value),)),)

    return fold

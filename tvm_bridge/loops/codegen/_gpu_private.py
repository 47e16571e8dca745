"""Gives each block its own copy, in shared memory, of a small tensor that atomics update."""

import dataclasses
from collections.abc import Iterator, Sequence

from tvm_bridge.loops._expressions import (
    ONE,
    ZERO,
    Expr,
    all_of,
    at_most,
    cast,
    constant,
    equal,
    less,
    load,
    negation,
    size,
)
from tvm_bridge.loops._statements import (
    Allocate,
    Block,
    If,
    Loop,
    Nest,
    Program,
    Statement,
    Store,
    atomics_in,
    contains,
    guarded,
    item_size,
    temporary,
    walk,
    with_blocks,
)
from tvm_bridge.loops.codegen._scatters import neutral_in
from tvm_bridge.loops.codegen._tiles import flat_index, for_each_element, iterations

# Eight blocks then fit on an SM.
_BYTES = 24 * 1024


@dataclasses.dataclass(frozen=True)
class _Copy:
    """If every term is `unit`, it counts them: only adding 32-bit integers needs no retries."""

    model: Store
    array: str
    start: Expr
    unit: Expr | None

    def at(self, indices: Sequence[Expr]) -> Expr:
        lengths = [size(self.model.element.tensor, i) for i in range(len(indices))]
        return load(self.array, self.start.type, [flat_index(indices, lengths)])

    def update(self, store: Store) -> Block:
        element = store.element
        unsure = (
            pair
            for pair, flag in zip(enumerate(element.args), element.data[1], strict=True)
            if flag
        )
        inside = (all_of([at_most(ZERO, x), less(x, size(element.tensor, i))]) for i, x in unsure)
        value = ONE if self.unit else store.value
        return guarded(all_of(inside), [Store(self.at(element.args), value, atomic=store.atomic)])

    def flush(self, indices: Sequence[Expr]) -> Block:
        own, element = self.at(indices), self.model.element
        value = cast(own, self.unit.type) * self.unit if self.unit else own
        store = Store(load(element.tensor, element.type, indices), value, atomic=self.model.atomic)
        return (If(negation(equal(own, self.start)), (store,)),)


def privatized(program: Program, block: Block) -> tuple[Expr, Block, Block]:
    """The condition that the tensors fit, the arrays, and the code that a block then runs."""
    atomics = atomics_in(block)
    # Otherwise nothing bounds the iterations of a block.
    may_count = not contains(block, Loop) and not any(
        isinstance(x, Nest) and (x.accumulators or contains(x.body, Nest)) for x in walk(block)
    )
    copies: dict[str, _Copy] = {}
    for store in atomics:
        tensor, op = store.element.tensor, str(store.atomic)
        terms = {x.value for x in atomics if x.element.tensor == tensor}
        counts = may_count and op == "add" and len(terms) == 1 and store.value.is_invariant
        dtype = "int32" if counts else program.dtype_of(tensor)
        array = temporary("", tensor, dtype)
        copies[tensor] = _Copy(store, array, neutral_in(op, dtype), store.value if counts else None)
    capacity = _BYTES // sum(item_size(program.dtype_of(x.array)) for x in copies.values())

    def redirected(inner: Block) -> Iterator[Statement]:
        for each in inner:
            if isinstance(each, Store) and each.atomic:
                yield from copies[each.element.tensor].update(each)
            else:
                yield with_blocks(each, redirected)

    starts, flushes = [], []
    for tensor, copy in copies.items():
        starts.append(for_each_element(program, tensor, lambda x: [Store(copy.at(x), copy.start)]))  # noqa: B023
        flushes.append(for_each_element(program, tensor, copy.flush))
    fits = all_of(at_most(iterations(each.axes), constant(capacity)) for each in starts)
    arrays = tuple(Allocate(each.array, capacity) for each in copies.values())
    return fits, arrays, (*starts, *redirected(block), *flushes)

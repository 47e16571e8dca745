"""From a scheduled program to the body of a TIR function."""

import collections
import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import tirx

from tvm_bridge.loops._expressions import FALSE, ONE, TRUE, Expr, Type, size, terms
from tvm_bridge.loops._statements import (
    ENDLESS,
    SCRATCH,
    Allocate,
    Assign,
    Barrier,
    Block,
    Check,
    Define,
    If,
    Launch,
    Loop,
    Prefetch,
    Program,
    Statement,
    Store,
    VectorLoad,
    VectorStore,
    blocks_of,
    owner_of,
)
from tvm_bridge.loops.codegen._arithmetic import (
    DTYPES,
    Arithmetic,
    cast,
    divide_naturals,
    dtype_of,
    in_double_width,
    in_unsigned,
    is_index_into,
    number,
    storage_of,
)
from tvm_bridge.loops.codegen._atomics import atomic_update
from tvm_bridge.loops.codegen._exponential import exponential
from tvm_bridge.loops.codegen._registers import offset_of
from tvm_bridge.runtime._errors import REPORTED_BITS

_WIDE = "int64"
_INTO_L2 = 0, 2, 1  # For LLVM's prefetch: to be read, of middling locality, and data.
_CPU = 1  # As DLPack numbers devices.


def identifier(name: str) -> str:
    """A name that C allows, and that none of its keywords, macros or functions has."""
    return re.sub(r"[^A-Za-z0-9]+", "_", f"v_{name}").rstrip("_")


def emit(
    program: Program,
    pointers: Mapping[str, Any],
    inputs: Mapping[Expr, Any],
    index_type: str | None,
) -> Any:
    """
    Args:
        program: It is scheduled.
        pointers: The memory of each tensor, `SCRATCH` included.
        inputs: The value of each size and scalar argument.
        index_type: A type in which no index or static comparison overflows, if one is known.
    """
    return _Emitter(program, pointers, inputs, index_type).function_body()


def _sequence(statements: Sequence[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(number(0, "int32"))


def _own_locals(block: Block) -> Iterator[Expr]:
    """Without those of other threads."""
    for statement in block:
        if isinstance(statement, Assign):
            yield statement.local
        elif isinstance(statement, VectorLoad):
            yield from statement.locals
        elif not isinstance(statement, Launch) and not getattr(statement, "is_parallel", False):
            for inner in blocks_of(statement):
                yield from _own_locals(inner)


class _Emitter:
    def __init__(
        self,
        program: Program,
        pointers: Mapping[str, Any],
        inputs: Mapping[Expr, Any],
        index_type: str | None,
    ) -> None:
        self._program, self._inputs = program, inputs
        self._index_type, self._may_overflow = index_type or _WIDE, index_type is None
        self._arithmetic = Arithmetic(self._share, self._wrap)
        # What is the same throughout a call is computed once, on the host.
        self._prelude: list[Any] = []
        self._invariants: dict[Any, Any] = {}
        self._statements = self._prelude
        # The counters, locals and static values of the enclosing blocks.
        self._known: collections.ChainMap[Any, Any] = collections.ChainMap()
        self._is_on_gpu = False
        self._buffers = {}
        for name, pointer in pointers.items():
            dtype, length = storage_of(program.dtype_of(name)), number(2**62, _WIDE)
            buffer = tirx.decl_buffer((length,), dtype, identifier(name), layout=None)
            self._prelude.append(tirx.DeclBuffer(buffer, data=pointer))
            self._buffers[name] = buffer

    def function_body(self) -> Any:
        body = self._own_block(self._program.body)
        # Even in a GPU's function, what the host allocates is in the host's memory.
        return tirx.AttrStmt(
            "default", "device_type", number(_CPU, "int32"), _sequence([*self._prelude, body])
        )

    @contextlib.contextmanager
    def _scope(self) -> Iterator[list[Any]]:
        outer = self._statements, self._known
        self._statements, self._known = [], self._known.new_child()
        yield self._statements
        self._statements, self._known = outer

    def _block(self, block: Block, counters: Mapping[Expr, Any] = {}) -> Any:
        with self._scope() as statements:
            self._known.update(counters)
            for statement in block:
                self._statement(statement)
        return _sequence(statements)

    def _own_block(self, block: Block, counters: Mapping[Expr, Any] = {}) -> Any:
        """A block that a new thread runs."""
        with self._scope() as statements:
            for each in dict.fromkeys(_own_locals(block)):
                self._known[each] = self._allocate(each.data, DTYPES[each.type])
            statements.append(self._block(block, counters))
        return _sequence(statements)

    def _allocate(self, name: str, dtype: str, length: int = 1, scope: str = "local") -> Any:
        # On the CPU, only a small "global" buffer is put on the stack.
        scope = scope if self._is_on_gpu else "global"
        buffer = tirx.decl_buffer((length,), dtype, identifier(name), scope=scope, layout=None)
        self._statements.append(tirx.AllocBuffer(buffer))
        return buffer

    def _share(self, value: Any, name: str = "") -> Any:
        if isinstance(value, tirx.Var | tirx.IntImm | tirx.FloatImm):
            return value
        variable = tirx.Var(identifier(name), dtype_of(value))
        if not self._is_on_gpu:
            # TVM's LLVM backend expands and simplifies what is bound, in exponential time.
            slot = self._allocate(f"{name}_slot", dtype_of(value))
            self._set(slot, value)
            value = tirx.BufferLoad(slot, [number(0, "int32")])
        self._statements.append(tirx.Bind(variable, value))
        return variable

    def _wrap(self, node: Any, left: Any, right: Any) -> Any:
        return (in_unsigned if self._is_on_gpu else in_double_width)(node, left, right)

    def _set(self, buffer: Any, value: Any, position: int = 0) -> None:
        self._statements.append(tirx.BufferStore(buffer, value, [number(position, "int32")]))

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Assign():
                self._set(self._known[statement.local], self._value(statement.value))
            case Define(counter, other) if other.op == "counter":
                # One whose extent comes from a tensor may be beyond the type of indices.
                self._known[counter] = self._known[other]
            case Define():
                value = self._index(statement.value)
                self._known[statement.counter] = self._share(value, statement.counter.data)
            case Store():
                self._store(statement)
            case Check():
                self._check(statement)
            case If():
                condition, body = self._value(statement.condition), self._block(statement.body)
                orelse = self._block(statement.orelse) if statement.orelse else None
                self._statements.append(tirx.IfThenElse(condition, body, orelse))
            case Loop(until=Expr() as until):
                self._loop_until(statement, until)
            case Loop():
                self._loop(statement)
            case Launch():
                self._launch(statement)
            case Allocate(array, length):
                dtype = storage_of(self._program.dtype_of(array))
                self._buffers[array] = self._allocate(array, dtype, length, "shared")
            case Barrier():
                self._statements.append(tirx.Evaluate(tirx.op.tvm_storage_sync("shared")))
            case Prefetch(element):
                place = tirx.BufferLoad(self._buffers[element.tensor], [self._locate(element)[0]])
                hints = (number(x, "int32") for x in _INTO_L2)
                call = tirx.call_llvm_intrin(
                    "void", "llvm.prefetch", tirx.address_of(place), *hints
                )
                self._statements.append(tirx.Evaluate(call))
            case VectorLoad():
                self._vector_load(statement)
            case VectorStore():
                self._vector_store(statement)
            case _:
                raise AssertionError(f"{statement} is not scheduled")

    def _loop(self, loop: Loop) -> None:
        extent = self._share(self._index(loop.extent))
        zero = number(0, dtype_of(extent))
        variable = tirx.Var(identifier(loop.counter.data), dtype_of(extent))
        kind = tirx.ForKind.PARALLEL if loop.is_parallel else tirx.ForKind.SERIAL
        body = (self._own_block if loop.is_parallel else self._block)(
            loop.body, {loop.counter: variable}
        )
        self._statements.append(tirx.For(variable, zero, extent, kind, body))

    def _loop_until(self, loop: Loop, until: Expr) -> None:
        goes_on = tirx.Not(self._value(until))
        if loop.extent == ENDLESS:
            self._statements.append(tirx.While(goes_on, self._block(loop.body)))
            return
        extent = self._share(self._index(loop.extent))
        count = self._allocate(f"{loop.counter.data}_count", dtype_of(extent))
        self._set(count, number(0, dtype_of(extent)))
        finished = tirx.BufferLoad(count, [number(0, "int32")])
        with self._scope() as body:
            variable = self._share(finished, loop.counter.data)
            body.append(self._block(loop.body, {loop.counter: variable}))
            self._set(count, tirx.Add(variable, number(1, dtype_of(extent))))
        goes_on = tirx.And(goes_on, tirx.LT(finished, extent))
        self._statements.append(tirx.While(goes_on, _sequence(body)))

    def _launch(self, launch: Launch) -> None:
        blocks = self._share(cast(self._index(launch.blocks), "int32"), "blocks")
        extents = {"threadIdx.x": number(launch.threads, "int32"), "blockIdx.x": blocks}
        thread, block = variables = [tirx.Var(tag.replace(".", "_"), "int32") for tag in extents]
        self._is_on_gpu = True
        body = self._own_block(launch.body, {launch.block: block, launch.thread: thread})
        self._is_on_gpu = False
        # Without this bound, ptxas saves registers by starting the loads in several batches.
        body = tirx.AttrStmt(
            "default", "tirx.launch_bounds_min_blocks_per_sm", number(1, "int32"), body
        )
        for variable, (tag, extent) in zip(variables, extents.items(), strict=True):
            span = tvm.ir.Range.from_min_extent(number(0, "int32"), extent)
            axis = tirx.IterVar(span, variable, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", extent, body)
        self._statements.append(body)

    def _check(self, check: Check) -> None:
        """One word holds the site and the value, so that two threads cannot mix their reports."""
        holds = self._value(check.holds)
        scratch, zero = self._buffers[SCRATCH], number(0, _WIDE)
        with self._scope() as report:
            half = 2 ** (REPORTED_BITS - 1)
            value = tirx.Max(self._value(check.value), number(-half, _WIDE))
            value = tirx.Min(value, number(half - 1, _WIDE))
            word = tirx.Add(value, number(((check.site + 1) << REPORTED_BITS) + half, _WIDE))
            is_first = tirx.EQ(tirx.BufferLoad(scratch, [zero]), zero)
            report.append(tirx.IfThenElse(is_first, tirx.BufferStore(scratch, word, [zero]), None))
        self._statements.append(tirx.IfThenElse(tirx.Not(holds), _sequence(report), None))

    def _store(self, statement: Store) -> None:
        element, dtype = statement.element, self._program.dtype_of(statement.element.tensor)
        stored = self._arithmetic.to_storage(self._value(statement.value), dtype)
        offset, is_inside = self._locate(element)
        buffer = self._buffers[element.tensor]
        store = tirx.BufferStore(buffer, stored, [offset])
        if statement.atomic:
            value = self._share(stored)
            store = atomic_update(statement.atomic, buffer, offset, value, self._is_on_gpu)
        if is_inside is not None:
            store = tirx.IfThenElse(is_inside, store, None)
        self._statements.append(store)

    def _load(self, element: Expr) -> Any:
        offset, is_inside = self._locate(element)
        stored = tirx.BufferLoad(self._buffers[element.tensor], [offset])
        if is_inside is not None:
            stored = self._share(tirx.if_then_else(is_inside, stored, number(0, dtype_of(stored))))
        dtype = self._program.dtype_of(element.tensor)
        return self._arithmetic.from_storage(stored, dtype, element.type)

    def _vector(self, element: Expr, lanes: int) -> tuple[Any, Any, Any]:
        """An array for the elements, its indices, and theirs in the tensor."""
        array = self._allocate("vector", storage_of(self._program.dtype_of(element.tensor)), lanes)
        whole = tirx.Ramp(number(0, "int32"), number(1, "int32"), lanes)
        # TVM moves a vector at once only if it can see that its offset is a multiple of its length.
        width = number(lanes, self._index_type)
        first = tirx.Mul(self._share(divide_naturals(self._locate(element)[0], width)), width)
        return array, whole, tirx.Ramp(first, number(1, self._index_type), lanes)

    def _vector_load(self, statement: VectorLoad) -> None:
        element, dtype = statement.element, self._program.dtype_of(statement.element.tensor)
        array, whole, offsets = self._vector(element, len(statement.locals))
        vector = tirx.BufferLoad(self._buffers[element.tensor], [offsets])
        self._statements.append(tirx.BufferStore(array, vector, [whole]))
        for lane, each in enumerate(statement.locals):
            stored = tirx.BufferLoad(array, [number(lane, "int32")])
            self._set(self._known[each], self._arithmetic.from_storage(stored, dtype, each.type))

    def _vector_store(self, statement: VectorStore) -> None:
        element, dtype = statement.element, self._program.dtype_of(statement.element.tensor)
        array, whole, offsets = self._vector(element, len(statement.values))
        for lane, value in enumerate(statement.values):
            self._set(array, self._arithmetic.to_storage(self._value(value), dtype), lane)
        vector = tirx.BufferLoad(array, [whole])
        self._statements.append(tirx.BufferStore(self._buffers[element.tensor], vector, [offsets]))

    def _is_aligned(self, element: Expr, alignment: int, lanes: int) -> Any:
        start = tirx.BufferLoad(self._buffers[element.tensor], [number(0, self._index_type)])
        address = tirx.reinterpret("uint64", tirx.address_of(start))
        remainders = (address, alignment), (self._locate(element)[0], lanes)
        return tirx.And(
            *(
                tirx.EQ(tirx.BitwiseAnd(x, number(step - 1, dtype_of(x))), number(0, dtype_of(x)))
                for x, step in remainders
            )
        )

    def _locate(self, element: Expr) -> tuple[Any, Any]:
        """The offset of an element, and the condition that it exists unless it surely does."""
        tensor, conditions, offset = element.tensor, [], None
        shifts = [0 if self._may_overflow else offset_of(index) for index in element.args]
        # Neighbours share the offset of what is left without the constants.
        common = [x - shift if shift else x for x, shift in zip(element.args, shifts, strict=True)]
        for dimension, index in enumerate(element.args):
            key = tensor, tuple(common[: dimension + 1])
            part = self._share(self._index(common[dimension]))
            is_sized = tensor != SCRATCH and owner_of(tensor)
            length = self._index(size(tensor, dimension)) if is_sized else None
            if element.data[1][dimension]:
                whole = self._index(index) if shifts[dimension] else part
                conditions.append(is_index_into(whole, cast(length, dtype_of(whole))))
            part = cast(part, self._index_type)
            if key in self._known:
                offset = self._known[key]
                continue
            offset = self._share(
                part if offset is None else tirx.Add(tirx.Mul(offset, length), part)
            )
            if all(x.is_static for x in key[1]):
                self._known[key] = offset
        offset = number(0, self._index_type) if offset is None else offset
        for dimension, shift in enumerate(shifts):
            if shift:
                later = (size(tensor, each) for each in range(dimension + 1, len(shifts)))
                stride = functools.reduce(Expr.__mul__, later, ONE)
                offset = tirx.Add(offset, self._times(self._index(stride), shift))
        return offset, functools.reduce(tirx.And, conditions) if conditions else None

    def _index(self, node: Expr) -> Any:
        """An integer, in the narrow type if it is static."""
        return self._value(node, is_index=node.is_static and not self._may_overflow)

    def _value(self, node: Expr, *, is_index: bool = False) -> Any:
        is_index = is_index and node.type is Type.INT
        dtype = self._index_type if is_index else DTYPES[node.type]
        if node.is_constant:
            return number(node.data, dtype)
        if node.op == "local":
            return tirx.BufferLoad(self._known[node], [number(0, "int32")])
        if node.op == "counter":
            return cast(self._known[node], dtype)
        key = node, is_index
        if node.is_invariant and node.type is not Type.BOOL:
            if key not in self._invariants:
                outer = self._statements, self._is_on_gpu
                self._statements, self._is_on_gpu = self._prelude, False
                name = str(node.data) if node.op in ("size", "argument") else "invariant"
                self._invariants[key] = self._share(self._compute(node, is_index, dtype), name)
                self._statements, self._is_on_gpu = outer
            return self._invariants[key]
        if not node.is_static or node.type is Type.BOOL:
            return self._compute(node, is_index, dtype)
        if key not in self._known:
            self._known[key] = self._share(self._compute(node, is_index, dtype))
        return self._known[key]

    def _compute(self, node: Expr, is_index: bool, dtype: str) -> Any:
        match node.op:
            case "size" | "argument":
                return cast(self._inputs[node], dtype)
            case "load":
                return self._load(node)
            case "wide":
                return self._value(node.args[0])
            case "call" if node.data == "exp" and dtype == "float32" and not self._is_on_gpu:
                return exponential(self._value(node.args[0]), self._share)
            case "sum":
                return self._polynomial(node, is_index)
            case "call" if node.data == "sqrt" and not self._is_on_gpu:
                # The C library's sets errno, which keeps LLVM from vectorising it.
                return tirx.call_llvm_pure_intrin(dtype, "llvm.sqrt", self._value(node.args[0]))
            case "is_aligned":
                return self._is_aligned(node.args[0], *node.data)
            case "is_nonnegative" | "is_zero":
                return self._arithmetic.apply(node, [self._index(node.args[0])])
            case "select" | "and" | "or" if any(arg.has_load for arg in node.args[1:]):
                return self._lazily(node)
        args = [self._value(arg, is_index=is_index) for arg in node.args]
        return cast(self._arithmetic.apply(node, args, may_overflow=not is_index), dtype)

    def _polynomial(self, node: Expr, is_index: bool) -> Any:
        add, multiply = (
            (tirx.Add, tirx.Mul)
            if is_index
            else (functools.partial(self._arithmetic.wrapping, op) for op in ("add", "mul"))
        )
        dtype, parts = self._index_type if is_index else _WIDE, []
        for monomial, factor in terms(node).items():
            factors = [self._value(atom, is_index=is_index) for atom in monomial]
            factors += [number(factor, dtype)] if factor != 1 or not monomial else []
            parts.append(functools.reduce(multiply, factors))
        return functools.reduce(add, parts)

    def _times(self, value: Any, factor: int) -> Any:
        if isinstance(value, tirx.IntImm):
            return number(value.value * factor, dtype_of(value))
        return tirx.Mul(value, number(factor, dtype_of(value)))

    def _lazily(self, node: Expr) -> Any:
        """Loads only on the side that Python would evaluate."""
        condition, *arms = node.args
        if node.op != "select":
            arms = [arms[0], FALSE] if node.op == "and" else [TRUE, arms[0]]
        test, result = self._value(condition), self._allocate("choice", DTYPES[node.type])
        branches = []
        for arm in arms:
            with self._scope() as statements:
                self._set(result, self._value(arm))
            branches.append(_sequence(statements))
        self._statements.append(tirx.IfThenElse(test, *branches))
        return tirx.BufferLoad(result, [number(0, "int32")])

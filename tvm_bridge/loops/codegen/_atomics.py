"""Atomic updates of 32 and 64 bits as TIR, in CUDA's words."""

from typing import Any

from tvm import tirx
from tvm.ir import PointerType, PrimType

from tvm_bridge.loops.codegen._arithmetic import dtype_of, number, reinterpret

# CUDA has no atomics for uint64_t, which is `unsigned long`. TVM prints this as a call.
WORD_CAST = "(unsigned long long*)"


def atomic_update(op: str, buffer: Any, offset: Any, value: Any, is_on_gpu: bool) -> Any:
    """As in Python, a minimum or a maximum keeps its NaN, and takes none."""
    dtype, place = dtype_of(value), tirx.BufferLoad(buffer, [offset])
    word = "u" + dtype.replace("float", "int")

    def improves(old: Any) -> Any:
        return tirx.LT(value, old) if op == "min" else tirx.LT(old, value)

    def call(name: str, type: str, *values: Any) -> Any:
        address = tirx.address_of(place)
        pointer = tirx.reinterpret(PointerType(PrimType(type), buffer.scope()), address)
        if type == "uint64":
            pointer = tirx.call_pure_extern(type, WORD_CAST, pointer)
        return tirx.call_extern(type, name, pointer, *(reinterpret(x, type) for x in values))

    if not is_on_gpu:
        new = tirx.Add(place, value) if op == "add" else tirx.Select(improves(place), value, place)
        return tirx.BufferStore(buffer, new, [offset])
    if op == "add":
        return tirx.Evaluate(call("atomicAdd", dtype if "float" in dtype else word, value))

    # Most values lose to the first that is read, even if that is stale.
    known, first = (
        tirx.decl_buffer((1,), dtype, "known", scope="local", layout=None),
        [number(0, "int32")],
    )
    old, seen = tirx.Var("old", dtype), tirx.Var("seen", word)
    is_done = tirx.EQ(seen, reinterpret(old, word))
    attempt = [
        tirx.Bind(old, tirx.BufferLoad(known, first)),
        tirx.Bind(seen, call("atomicCAS", word, old, value)),
        tirx.BufferStore(known, tirx.Select(is_done, value, reinterpret(seen, dtype)), first),
    ]
    loop = tirx.While(improves(tirx.BufferLoad(known, first)), tirx.SeqStmt(attempt))
    return tirx.SeqStmt([tirx.AllocBuffer(known), tirx.BufferStore(known, place, first), loop])

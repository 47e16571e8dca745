"""From GPU functions in TIR to OpenCL C, by TVM's generator.

Left alone, it prints floats to seven digits, reinterprets through pointers, needs an extension for
float16, and fences only local memory at a barrier. Such nodes become calls before it sees them.
"""

import re
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from tvm_bridge.loops.codegen._arithmetic import dtype_of, number
from tvm_bridge.loops.codegen._atomics import WORD_CAST

_PRELUDE = """\
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#define choose(condition, a, b) ((condition) ? (a) : (b))
float from_half(ushort bits) { return vload_half(0, (const half*)&bits); }
ushort to_half(float x) { ushort bits; vstore_half_rte(x, 0, (half*)&bits); return bits; }
"""
# CUDA's, for each address space. OpenCL 1.2 adds only integers.
_ATOMICS = """\
#define OVERLOADED __attribute__((overloadable))
#define ATOMICS(space, word, real, add, swap) \\
  OVERLOADED word atomicCAS(space word* p, word old, word x) { return swap(p, old, x); } \\
  OVERLOADED word atomicAdd(space word* p, word x) { return add(p, x); } \\
  OVERLOADED real atomicAdd(space real* p, real x) { \\
    word old, seen = as_##word(*p); \\
    do { old = seen; } \\
    while ((seen = swap((space word*)p, old, as_##word(as_##real(old) + x))) != old); \\
    return as_##real(old); \\
  }
ATOMICS(__global, uint, float, atomic_add, atomic_cmpxchg)
ATOMICS(__local, uint, float, atomic_add, atomic_cmpxchg)
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
ATOMICS(__global, ulong, double, atom_add, atom_cmpxchg)
ATOMICS(__local, ulong, double, atom_add, atom_cmpxchg)
"""
_C_TYPES = {
    "int32": "int",
    "uint32": "uint",
    "int64": "long",
    "uint64": "ulong",
    "float32": "float",
    "float64": "double",
}
_REPAIRS = {
    r"(?s)#ifdef cl_khr_fp(16|64)\n.*?#endif\n+": "",
    r"(?m)^__kernel .*;\n": "",  # Declarations of the other kernels.
    r"\bhalf(\d*)\b": r"ushort\1",  # Halves are only moved, and converted by the prelude.
    r"\bCLK_LOCAL_MEM_FENCE\b": "CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE",
}


def opencl_source(kernels: tvm.IRModule, target: Target) -> str:
    parts = []
    for name, function in sorted(kernels.functions_items(), key=lambda x: x[0].name_hint):
        rules = [
            (tirx.FloatImm, _constant),
            (tirx.Cast, _cast),
            (tirx.Select, _select),
            (tvm.ir.Call, _call),
        ]
        body = tvm_ffi.structural_map(function.body, rules, order="post")
        mod = tvm.IRModule({name: function.with_body(body)})
        text = str(tvm.get_global_func("target.build.opencl")(mod, target).inspect_source())
        for pattern, replacement in _REPAIRS.items():
            text = re.sub(pattern, replacement, text)
        # AMD's compiler otherwise allows for 256 threads.
        size = f"__attribute__((reqd_work_group_size({_threads(function)}, 1, 1)))"
        parts.append(text.replace("__kernel ", f"__kernel {size}\n"))
    has_atomics = any(re.search(r"\batomic(Add|CAS)\b", part) for part in parts)
    return "\n".join([_PRELUDE, *[_ATOMICS] * has_atomics, *parts])


def _threads(function: Any) -> int:
    extents = {}

    def note(statement: Any) -> None:
        if statement.attr_key == "thread_extent":
            extents[statement.node.thread_tag] = statement.value

    tvm_ffi.structural_walk(function.body, (tirx.AttrStmt, note))
    return int(extents["threadIdx.x"])


def _constant(node: Any) -> Any:
    """Infinity and NaN would be printed as float32, which makes a call ambiguous."""
    dtype = dtype_of(node)
    value = np.dtype(dtype).type(node.value)
    if np.isfinite(value) and type(value)(f"{value:e}") == value:
        return node
    bits = value.view(dtype.replace("float", "int"))
    return tirx.call_pure_extern(dtype, f"as_{_C_TYPES[dtype]}", number(int(bits), str(bits.dtype)))


def _cast(node: Any) -> Any:
    if "float16" not in (dtype_of(node), dtype_of(node.value)):
        return node
    name = "to_half" if dtype_of(node) == "float16" else "from_half"
    return tirx.call_pure_extern(dtype_of(node), name, node.value)


def _select(node: Any) -> Any:
    """OpenCL's `select` takes no bools."""
    arguments = node.condition, node.true_value, node.false_value
    return tirx.call_pure_extern(dtype_of(node), "choose", *arguments)


def _call(node: Any) -> Any:
    match node.op.name, list(node.args):
        case "tirx.reinterpret", [value] if not isinstance(value.ty, tvm.ir.PointerType):
            return tirx.call_pure_extern(dtype_of(node), f"as_{_C_TYPES[dtype_of(node)]}", value)
        case "tirx.call_pure_extern", [name, pointer] if name.value == WORD_CAST:
            return pointer
        case "tirx.call_pure_extern", [name, *args] if dtype_of(node) == "float32":
            # The math functions are overloaded.
            return tirx.call_pure_extern("float32", name.value.removesuffix("f"), *args)
    return node

"""From a kernel's TIR functions to object code and CUDA source that need no TVM."""

import platform
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target
from tvm.tirx.build import codegen_build

from tvm_bridge.loops._build import pointer_type, with_gpu_kernels_apart
from tvm_bridge.loops.codegen._arithmetic import dtype_of, number
from tvm_bridge.runtime._targets import exact_cuda_math, resolve_target

# Not this machine's processor, as the file is served on another.
_HOST = {"kind": "llvm"} | ({"mcpu": "x86-64-v3"} if platform.machine() == "x86_64" else {})
TARGETS = {
    "cpu": resolve_target(_HOST),
    "cuda": resolve_target({"kind": "cuda", "arch": "sm_80", "host": _HOST}),
}

_C_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}
_LAUNCHER = """
extern "C" int launch_{name}({parameters}) {{
  void* arguments[] = {{{addresses}}};
  return cudaLaunchKernel((const void*){name}, blocks, threads, arguments, 0, stream);
}}
"""


class Entry(NamedTuple):
    """A function from `to_function`, and the word that holds each parameter after the first."""

    function: Any
    places: Sequence[int]


def compile_entries(entries: Mapping[str, Entry], device: str) -> dict[str, bytes]:
    """Files by their names, which define a C function for each entry."""
    target = TARGETS[device]
    host = Target(_HOST)
    named = {name: x.function.with_attr("global_symbol", name) for name, x in entries.items()}
    with target, exact_cuda_math(), tempfile.TemporaryDirectory() as folder:
        bound = tirx.transform.BindTarget(target.with_host(host))(tvm.IRModule(named))
        parts = {x.name_hint: y for x, y in with_gpu_kernels_apart(bound).functions_items()}
        functions = {x: _taking_words(x, parts.pop(x), y.places, host) for x, y in entries.items()}
        mod = tirx.transform.LowerTVMBuiltin()(tvm.IRModule(functions))
        path = Path(folder, f"{device}_host.o")
        codegen_build(mod, host).write_to_file(str(path))
        files = {path.name: path.read_bytes()}
        if parts:
            source = str(codegen_build(tvm.IRModule(parts), target).inspect_source("cuda"))
            files["kernels.cu"] = "".join([source, *map(_launcher, sorted(parts.items()))]).encode()
    return files


def _taking_words(name: str, function: Any, places: Sequence[int], host: Target) -> Any:
    address = tirx.Var("words", pointer_type("int64"))
    words = tirx.decl_buffer((max(places) + 1,), "int64", "words", layout=None)

    def word(place: int) -> Any:
        return tirx.BufferLoad(words, [number(place, "int32")])

    def redirect(call: Any) -> Any:
        match getattr(call.op, "name", None), list(call.args):
            case "tirx.tvm_call_packed", [callee, *_] if callee.value == "__tvm_set_device":
                return number(0, "int32")
            case "tirx.call_ffi_kernel", [kernel, *arguments, blocks, threads]:
                # The caller asks CUDA for errors.
                stream = tirx.reinterpret(address.ty, word(0))
                launcher = f"launch_{kernel.value}"
                return tirx.call_extern("int32", launcher, stream, blocks, threads, *arguments)
        return call

    device, *parameters = function.params
    body = [
        tirx.DeclBuffer(words, data=address),
        tirx.Bind(device, number(0, "int32")),
        *(
            tirx.Bind(each, tirx.reinterpret(each.ty, word(place)))
            for each, place in zip(parameters, places, strict=True)
        ),
        tvm_ffi.structural_map(function.body, (tvm.ir.Call, redirect), order="post"),
        tirx.Return(number(0, "int32")),
    ]
    attrs = {"global_symbol": name, "target": host, "tirx.noalias": True}
    return tirx.PrimFunc([address], tirx.SeqStmt(body), tvm.ir.PrimType("int32")).with_attr(attrs)


def _launcher(named: tuple[str, Any]) -> str:
    name, kernel = named
    declared = [f"{_c_type(each)} a{i}" for i, each in enumerate(kernel.params)]
    return _LAUNCHER.format(
        name=name,
        parameters=", ".join(["cudaStream_t stream", "int blocks", "int threads", *declared]),
        addresses="".join(f"&a{i}, " for i in range(len(declared))) + "nullptr",
    )


def _c_type(variable: Any) -> str:
    if isinstance(variable.ty, tvm.ir.PointerType):
        return "void*"
    return _C_TYPES.get(dtype_of(variable), f"{dtype_of(variable)}_t")

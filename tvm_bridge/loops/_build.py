"""From scheduled programs to TIR functions, and from those to machine code."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import PointerType, PrimType
from tvm.target import Target, codegen
from tvm.tirx import compilation_pipeline

from tvm_bridge.loops._compiled import Workspace
from tvm_bridge.loops._expressions import size
from tvm_bridge.loops._statements import (
    SCRATCH,
    Program,
    loads_in,
    owner_of,
    scalar,
    temporaries_in,
)
from tvm_bridge.loops.analysis._endless import REPORT
from tvm_bridge.loops.codegen._arithmetic import DTYPES, dtype_of, number, storage_of
from tvm_bridge.loops.codegen._emit import emit, identifier
from tvm_bridge.runtime._targets import exact_cuda_math

# The name of a pipeline that lowers our functions in our way, and all others in TVM's.
PIPELINE = "tvm_bridge.loops"

_PREFIX = "python_kernel_"
FUNCTIONS = f"{_PREFIX}fast", f"{_PREFIX}general", f"{_PREFIX}ordered"
_CUDA = 2  # As DLPack numbers devices.


def device_of(target: Target) -> str:
    """Whose schedule it takes. Every GPU takes CUDA's."""
    return "cpu" if target.kind.name == "llvm" else "cuda"


def function_name(role: str) -> str:
    """Such a name sends a function through our passes, with the GPU kernels cut from it."""
    return _PREFIX + role


def is_kernel(name: tvm.ir.GlobalVar) -> bool:
    return bool(name.name_hint.startswith(_PREFIX))


def index_type(device: str, *, is_fast: bool) -> str | None:
    return None if not is_fast else "int32" if device == "cuda" else "int64"


def scratch_words(program: Program) -> int:
    """How many it needs beyond the one for errors. Code that reads that one always gets some."""
    return max(program.scratch_words, int(REPORT in loads_in(program.body)))


def workspace_of(*versions: Program) -> Workspace:
    owners = [list(map(owner_of, temporaries_in(each.body))) for each in versions]
    return Workspace(list(map(scratch_words, versions)), owners)


def pointer_type(dtype: str) -> Any:
    return PointerType(PrimType(storage_of(dtype)), "global")


def to_function(program: Program, device: str, indices: str | None) -> Any:
    """Takes the device's number, the scratch memory, each scalar or address with its sizes, and the
    address of each temporary.

    Addresses cost less to pass than TVM's tensors, and need no alignment.
    """
    device_number = tirx.Var("device", "int32")
    pointers = {SCRATCH: tirx.Var("scratch", pointer_type("int64"))}
    parameters, inputs = [device_number, pointers[SCRATCH]], {}
    for each in program.parameters:
        if each.rank is None:
            inputs[scalar(each)] = tirx.Var(identifier(each.name), DTYPES[scalar(each).type])
            parameters.append(inputs[scalar(each)])
        elif each.same_as is None:
            pointers[each.name] = tirx.Var(identifier(each.name), pointer_type(each.dtype))
            sizes = [
                tirx.Var(identifier(f"{each.name}_size{i}"), "int64") for i in range(each.rank)
            ]
            inputs |= {size(each.name, i): variable for i, variable in enumerate(sizes)}
            parameters += [pointers[each.name], *sizes]
    for name in temporaries_in(program.body):
        pointers[name] = tirx.Var(identifier(name), pointer_type(program.dtype_of(name)))
        parameters.append(pointers[name])

    body = emit(program, pointers, inputs, indices)
    if device == "cuda":
        # As TVM does for a function of tensors. It also gives a new thread its CUDA context.
        select = tirx.call_packed("__tvm_set_device", number(_CUDA, "int32"), device_number)
        body = tirx.SeqStmt([tirx.Evaluate(select), body])
    body = tirx.AttrStmt("default", "device_id", device_number, body)
    return tirx.PrimFunc(parameters, body).with_attr("tirx.noalias", True)


def to_module(*versions: Any) -> tvm.IRModule:
    named = zip(FUNCTIONS, versions, strict=False)
    return tvm.IRModule({name: x.with_attr("global_symbol", name) for name, x in named})


def build(mod: tvm.IRModule, target: Target) -> Any:
    if device_of(target) == "cpu" and codegen.target_has_features("avx512f", target):
        # For Intel's processors, LLVM would otherwise use half of each register.
        options = dict(target.export())
        target = Target(options | {"mattr": ["-prefer-256-bit", *options.get("mattr", ())]})
    with target, exact_cuda_math():
        return tirx.build(mod, target, pipeline=PIPELINE)


def _has_barrier(function: Any) -> bool:
    return "tvm_storage_sync" in function.script()


def _takes_bfloat16(function: Any) -> bool:
    return any(getattr(each.ty, "dtype", None) == "bfloat16" for each in function.params)


def _with_exact_doubles(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM prints a float64 for CUDA with 15 decimals, which makes 1e-20 zero."""

    def as_bits(node: Any) -> Any:
        if dtype_of(node) != "float64" or not math.isfinite(node.value) or node.value.is_integer():
            return node
        bits = number(int(np.float64(node.value).view("int64")), "int64")
        return tirx.call_pure_extern("float64", "__longlong_as_double", bits)

    for name, function in mod.functions_items():
        # The function that starts the kernels has their target too, with a host.
        if (target := function.attrs["target"]).kind.name == "cuda" and target.host is None:
            rule = tirx.FloatImm, as_bits
            mod[name] = function.with_body(
                tvm_ffi.structural_map(function.body, rule, order="post")
            )
    return mod


def with_gpu_kernels_apart(mod: tvm.IRModule) -> tvm.IRModule:
    """Without TVM's simplifier, which treats floats as real numbers and fails on unsigned ones."""
    transform = tirx.transform
    for name, function in mod.functions_items():
        if isinstance(function.body, s_tir.SBlockRealize):  # An inlined kernel's root.
            mod[name] = function.with_body(function.body.block.body)
    for step in transform.VectorizeLoop(), transform.UnrollLoop(), transform.SplitHostDevice():
        mod = step(mod)
    for name, function in mod.functions_items():
        # The compiler may move accesses through a restricted pointer across a barrier.
        if device_of(function.attrs["target"]) == "cuda" and _has_barrier(function):
            mod[name] = function.without_attr("tirx.noalias")
    return _with_exact_doubles(mod)


def _lower(mod: tvm.IRModule) -> tvm.IRModule:
    mod, transform = with_gpu_kernels_apart(mod), tirx.transform
    # LLVM's backend has no type for an inlined kernel's bfloat16 parameters. No other function
    # gets the pass for that, which fails on a test of an address's alignment.
    narrow = [name for name, function in mod.functions_items() if _takes_bfloat16(function)]
    mod = transform.MakePackedAPI()(mod)
    for name in narrow:
        mod.update(transform.BF16StorageLegalize()(tvm.IRModule({name: mod[name]})))
    return mod


def _by_origin(for_ours: Callable[[Any], Any], for_others: Callable[[Any], Any]) -> Any:
    def run(mod: tvm.IRModule, context: Any) -> tvm.IRModule:
        if not any(map(is_kernel, mod.get_global_vars())):
            return for_others(mod)
        result = tvm.IRModule({}, attrs=mod.attrs)
        for wanted, step in (True, for_ours), (False, for_others):
            items = mod.functions_items()
            if part := {x: y for x, y in items if is_kernel(x) == wanted}:
                result.update(step(tvm.IRModule(part, attrs=mod.attrs)))
        return result

    return tvm.transform.module_pass(run, opt_level=0, name="LowerPythonKernels")


def _pipeline() -> tuple[Any, Any, Any]:
    lower, finish_host, finish_device = compilation_pipeline.get_tir_pipeline("default")
    return (
        _by_origin(_lower, lower),
        lambda: _by_origin(tirx.transform.LowerTVMBuiltin(), finish_host()),
        lambda: _by_origin(lambda mod: mod, lambda mod: _with_exact_doubles(finish_device()(mod))),
    )


compilation_pipeline.register_tir_pipeline(PIPELINE, _pipeline)

"""Compiles a module into host code that launches through Python, and code for the device."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target
from tvm.tirx.build import codegen_build, split_host_device_mods

from tvm_bridge.loops._build import PIPELINE
from tvm_bridge.loops.codegen._arithmetic import dtype_of, number
from tvm_bridge.loops.vendors import _rocm
from tvm_bridge.loops.vendors._code import LAUNCH, POINTER, DeviceCode
from tvm_bridge.loops.vendors._source import opencl_source
from tvm_bridge.loops.vendors._targets import amd_architecture


def build_apart(mod: tvm.IRModule, target: Target) -> tuple[Any, DeviceCode]:
    host, kernels = _split(mod, target)
    signatures = {
        name.name_hint: [
            POINTER if isinstance(each.ty, tvm.ir.PointerType) else dtype_of(each)
            for each in function.params
        ]
        for name, function in kernels.functions_items()
    }
    source, architecture = opencl_source(kernels, target), amd_architecture(target)
    code_object = _rocm.compile_source(source, architecture) if architecture else ""
    code = DeviceCode(source, signatures, architecture, code_object)
    return codegen_build(host, target.host), code


def device_source(mod: tvm.IRModule, target: Target) -> str:
    return opencl_source(_split(mod, target)[1], target)


def _split(mod: tvm.IRModule, target: Target) -> tuple[tvm.IRModule, tvm.IRModule]:
    lower, finish_host, _ = tirx.get_tir_pipeline(PIPELINE)
    host, by_target = split_host_device_mods(lower(tirx.transform.BindTarget(target)(mod)))
    kernels = next(iter(by_target.values()), tvm.IRModule())

    def redirect(call: Any) -> Any:
        match call.op.name, list(call.args):
            case "tirx.tvm_call_packed", [name, *_] if name.value == "__tvm_set_device":
                return number(0, "int32")
            case "tirx.call_ffi_kernel", [name, *arguments, blocks, threads]:
                return tirx.call_packed(LAUNCH, name, blocks, threads, *arguments)
        return call

    for name, function in host.functions_items():
        body = tvm_ffi.structural_map(function.body, (tvm.ir.Call, redirect), order="post")
        host[name] = function.with_body(body)
    return finish_host()(host), kernels

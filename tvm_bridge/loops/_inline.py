"""A kernel's op as a TIR function of a Relax module."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import tvm
from tvm import relax, s_tir, tirx
from tvm.target import Target

from tvm_bridge.loops._build import (
    function_name,
    index_type,
    is_kernel,
    pointer_type,
    scratch_words,
)
from tvm_bridge.loops._compiled import is_deterministic
from tvm_bridge.loops._expressions import ZERO, constant, size
from tvm_bridge.loops._op import KernelOp, as_traced, is_overwritten
from tvm_bridge.loops._statements import (
    SCRATCH,
    Block,
    Parameter,
    Program,
    Store,
    loads_in,
    owner_of,
    scalar,
    temporaries_in,
)
from tvm_bridge.loops._variant import Variant
from tvm_bridge.loops.analysis._endless import REPORT
from tvm_bridge.loops.codegen._arithmetic import DTYPES, number
from tvm_bridge.loops.codegen._emit import emit, identifier
from tvm_bridge.loops.codegen._gpu import schedule_for_gpu
from tvm_bridge.loops.codegen._parts import in_order
from tvm_bridge.loops.codegen._serial import warn_once
from tvm_bridge.loops.codegen._tiles import filled
from tvm_bridge.loops.frontend._hints import Hints
from tvm_bridge.loops.frontend._values import element_type
from tvm_bridge.runtime._errors import KernelError, Site

# A module is imported for any target. So the CPU's function holds the GPU's, or why there is none.
_FOR_GPU = "torch_kernels.for_gpu"
_SERIAL_LOOPS = "torch_kernels.serial_loops"
_OPAQUE_PATTERN = 8  # Of TVM's OpPatternKind: never fused.


def inline(
    op: KernelOp,
    builder: relax.BlockBuilder,
    inputs: Sequence[Any],
    operands: Sequence[Any],
    outputs: Sequence[torch.Tensor],
    type_of: Callable[[torch.Tensor], Any],
    report: Callable[[Any, Sequence[Site], dict[str, Any]], None],
) -> list[Any]:
    """Emits the call, and returns its outputs.

    Args:
        op: The kernel's.
        builder: Of the function that calls it.
        inputs: The traced tensors and the scalars that it is given.
        operands: The Relax value of each tensor among those.
        outputs: The traced tensors that it returns.
        type_of: Gives the Relax type of a traced tensor.
        report: Takes the word in which the kernel reports an error, its sites, and the shapes.
    """
    values = op.in_order(inputs, outputs)
    variant = op.variant_for(values)
    parameters = {each.name: each for each in variant.program.parameters}
    named = dict(zip(parameters, values, strict=True))
    tensors = [parameters[x] for x in (*op.inputs, *op.outputs) if parameters[x].rank is not None]
    is_static = all(isinstance(x, int) for each in tensors for x in named[each.name].shape)
    traced = as_traced(values)

    unset = [x for x in op.outputs if not (is_static and is_overwritten(variant, x, traced))]
    kinds = (element_type(parameters[name].dtype) for name in unset)
    fills = (filled(variant.program, x, constant(0, y)) for x, y in zip(unset, kinds, strict=True))
    zeros = in_order(tuple(fills))
    verdicts = {x: variant.judge(x)(traced) for x in ("cpu", "cuda")}
    is_fast = {x: verdict.is_fast and is_static for x, verdict in verdicts.items()}
    may_fail = bool(variant.program.sites) and (
        not is_static or any(verdict.may_fail for verdict in verdicts.values())
    )
    program = dataclasses.replace(variant.program, body=(*zeros, *variant.program.body))

    def scheduled(device: str) -> Program:
        form = variant.scheduled(
            device, is_fast=is_fast[device], is_ordered=is_deterministic(), program=program
        )
        has_report = may_fail or REPORT in loads_in(form.body)
        return _after_clearing_report(form, device) if has_report else form

    forms = {"cpu": scheduled("cpu")}
    try:
        forms["cuda"] = scheduled("cuda")
        for_gpu = None
    except KernelError as error:
        for_gpu = str(error)

    names = temporaries_in(statement for form in forms.values() for statement in form.body)
    temporaries = [Parameter(x, program.dtype_of(x), parameters[owner_of(x)].rank) for x in names]
    named |= {x.name: named[owner_of(x.name)].to(getattr(torch, x.dtype)) for x in temporaries}
    words = 1 + max(map(scratch_words, forms.values()))
    functions = {
        device: _function(
            variant, form, tensors + temporaries, named, words, device, is_fast[device]
        )
        for device, form in forms.items()
    }
    function = functions["cpu"].with_attr(_FOR_GPU, for_gpu or functions["cuda"])
    function = function.with_attr(_SERIAL_LOOPS, variant.serial_loops())
    arguments = [
        x if str(x.ty.dtype) == each.dtype else builder.emit(relax.op.astype(x, each.dtype))
        for x, each in zip(operands, tensors, strict=False)
    ]
    stored = [*outputs, *(named[each.name] for each in temporaries)]
    types = [*map(type_of, stored), relax.TensorType([words], "int64")]
    callee = builder.add_func(function, function_name(identifier(program.name)))
    results = builder.emit(relax.call_tir(callee, relax.Tuple(arguments), types))
    if may_fail:
        word = builder.emit(relax.op.strided_slice(results[len(stored)], [0], [0], [1]))
        shapes = {x: list(y.shape) for x, y in named.items() if isinstance(y, torch.Tensor)}
        report(word, [site.without_folders() for site in program.sites], shapes)
    return [builder.emit(relax.TupleGetItem(results, i)) for i in range(len(outputs))]


def choose_forms(mod: tvm.IRModule, target: Target) -> None:
    """Leaves in `mod` only the target's form of each inlined kernel."""
    for name, function in mod.functions_items():
        if _FOR_GPU not in function.attrs:
            continue
        chosen = function.attrs[_FOR_GPU] if target.kind.name == "cuda" else function
        if isinstance(chosen, str):
            raise KernelError(chosen)
        if chosen is not function:
            warn_once(function.attrs[_SERIAL_LOOPS])
        mod[name] = chosen.without_attr(_FOR_GPU).without_attr(_SERIAL_LOOPS)


def fold_constants_but_kernels(mod: tvm.IRModule) -> tvm.IRModule:
    """To fold a kernel of weights alone, TVM would build it with passes that change its result."""
    kernels = {name: each for name, each in mod.functions_items() if is_kernel(name)}
    hidden = mod.clone()
    for name in kernels:
        hidden[name] = relax.ExternFunc(name.name_hint, kernels[name].ty)
    mod = relax.transform.FoldConstant()(hidden)
    for name, function in kernels.items():
        mod[name] = function
    return mod


def _after_clearing_report(program: Program, device: str) -> Program:
    clear: Block = (Store(REPORT, ZERO),)
    if device == "cuda":
        clear = schedule_for_gpu(
            dataclasses.replace(program, body=clear), Hints(), is_fast=True
        ).body
    return dataclasses.replace(program, body=(*clear, *program.body))


def _function(
    variant: Variant,
    program: Program,
    tensors: Sequence[Parameter],
    values: dict[str, Any],
    words: int,
    device: str,
    is_fast: bool,
) -> Any:
    scalars = (each for each in program.parameters if each.rank is None)
    inputs = {scalar(x): number(values[x.name], DTYPES[scalar(x).type]) for x in scalars}
    buffers = {}
    for each in tensors:
        shape = [
            number(x, "int64") if isinstance(x, int) else tirx.Var(f"size{i}", "int64")
            for i, x in enumerate(values[each.name].shape)
        ]
        inputs = {size(each.name, i): length for i, length in enumerate(shape)} | inputs
        buffers[each.name] = tirx.decl_buffer(shape, each.dtype, identifier(each.name), layout=None)
    buffers[SCRATCH] = tirx.decl_buffer([number(words, "int64")], "int64", "scratch", layout=None)
    pointers = {
        name: tirx.reinterpret(pointer_type(program.dtype_of(name)), tirx.buffer_data(buffer))
        for name, buffer in buffers.items()
    }
    body = emit(program, pointers, inputs, index_type(device, is_fast=is_fast))
    # Relax's search for reshapes insists on a root block.
    body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    attrs = {"tirx.noalias": True, "tirx.is_scheduled": True, "op_pattern": _OPAQUE_PATTERN}
    mod = tvm.IRModule({"main": tirx.PrimFunc(list(buffers.values()), body).with_attr(attrs)})
    return variant.after_passes(mod, "llvm" if device == "cpu" else device)["main"]

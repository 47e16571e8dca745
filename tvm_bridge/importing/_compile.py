"""From a model to a callable."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import tvm
from torch import Tensor
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as cpu_pipeline
from tvm.relax.backend.cuda import pipeline as cuda_pipeline
from tvm.target import Target

from torch_kernels._torch_compat import TreeSpec, tree_leaves
from tvm_bridge.importing._convert import Params, import_program, trace
from tvm_bridge.importing._interface import signature_of
from tvm_bridge.importing._kernels import kernels_of
from tvm_bridge.importing._lowering import lower
from tvm_bridge.importing._our_ops import LIBRARY_PREFIX
from tvm_bridge.loops._build import PIPELINE
from tvm_bridge.runtime._saved import CompiledModel
from tvm_bridge.runtime._targets import TargetLike, exact_cuda_math, machine_for, resolve_target
from tvm_bridge.schedules._default import schedule_by_default


def compile(
    model: torch.nn.Module | tvm.IRModule,
    args: Tensor | Sequence[Tensor] | None = None,
    target: TargetLike = "auto",
    dynamic_shapes: Any = None,
    *,
    params: Mapping[str, Any] | None = None,
    optimize: bool = True,
    skip_padding: bool | None = None,
) -> CompiledModel:
    """Compiles a model for inference, with a copy of its weights.

    Args:
        model: A module that `torch.export` can trace, or a Relax module, whose functions keep any
            schedules that they have.
        args: Example inputs, on the model's device. A Relax module needs none.
        target: "cuda" for the current GPU, "llvm" for this CPU, "auto" for the first of those that
            exists, or a TVM target of either kind.
        dynamic_shapes: As for `torch.export.export`.
        params: The weights of a Relax module, unless they are bound.
        optimize: Moves a PyTorch model's own computations onto our ops.
        skip_padding: As for `torch_kernels.optimize`: True also where an output shows the padding,
            which is then zeros, and False nowhere.

    Raises:
        NotImplementedError: TVM cannot import an operator, which the message names.
    """
    target = resolve_target(target)
    args = (args,) if isinstance(args, Tensor) else tuple(args or ())
    if isinstance(model, tvm.IRModule):
        if dynamic_shapes is not None:
            raise ValueError("a Relax module has its shapes; give convert_to_relax dynamic_shapes")
        if not optimize:
            raise ValueError("a Relax module has its ops; give convert_to_relax optimize=False")
        if skip_padding is not None:
            raise ValueError("a Relax module has its ops; give convert_to_relax skip_padding")
        mod, rebuild = model, None
    else:
        if params is not None:
            raise ValueError("params is for a Relax module; a PyTorch model has its own weights")
        builder, weights = relax.BlockBuilder(), Params()
        program = trace(model, args, dynamic_shapes, optimize=optimize, skip_padding=skip_padding)
        import_program(program, weights, builder, "main", None, kernels_of(target))
        mod, params = builder.finalize(), weights
        rebuild = functools.partial(_rebuild, program.call_spec.out_spec)

    mod = lower(mod, params, target)
    signature = signature_of(mod["main"])
    if args:
        signature.check(signature.bind(args, {}))
    machine = machine_for(target, _calls_our_kernels(mod))
    module = _build(schedule_by_default(mod, target), target)
    return CompiledModel(module, signature, machine, rebuild)


def _build(mod: tvm.IRModule, target: Target) -> Any:
    backend = cuda_pipeline if target.kind.name == "cuda" else cpu_pipeline
    passes = [*backend.dataflow_lower_passes(target), *backend.finalize_passes(target)]
    with target, exact_cuda_math():
        steps = tvm.transform.Sequential(passes)
        return relax.build(mod, target, relax_pipeline=steps, tir_pipeline=PIPELINE).jit()


def _calls_our_kernels(mod: tvm.IRModule) -> bool:
    names = []

    def visit(expression: Any) -> None:
        if isinstance(expression, relax.ExternFunc):
            names.append(expression.global_symbol)

    for function in mod.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, visit)
    return any(name.startswith(LIBRARY_PREFIX) for name in names)


def _rebuild(spec: TreeSpec, outputs: Any) -> Any:
    return spec.unflatten(tree_leaves(outputs))

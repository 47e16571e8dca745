"""From a model to a callable."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import tvm
from torch import Tensor
from torch.export import Dim, ExportedProgram
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as cpu_pipeline
from tvm.relax.backend.cuda import pipeline as cuda_pipeline
from tvm.target import Target

from torch_kernels._torch_compat import tree_leaves
from torch_kernels.decode._export import Exportable
from torch_kernels.frontend.transformers._export import graphs_for, keeps_cache
from torch_kernels_common.files import check_writable
from tvm_bridge.importing._convert import Loaders, copies_of, import_program, trace
from tvm_bridge.importing._interface import signature_of
from tvm_bridge.importing._kernels import kernels_of
from tvm_bridge.importing._lowering import lower
from tvm_bridge.loops._build import PIPELINE
from tvm_bridge.runtime._library import load_library
from tvm_bridge.runtime._model import Weight
from tvm_bridge.runtime._saved import CompiledDecoder, CompiledModel
from tvm_bridge.runtime._signature import TENSOR, Signature
from tvm_bridge.runtime._targets import TargetLike, exact_cuda_math, machine_for, resolve_target
from tvm_bridge.runtime._tensors import to_tvm
from tvm_bridge.schedules._default import schedule_by_default


def compile(
    model: torch.nn.Module | tvm.IRModule,
    args: Tensor | Sequence[Tensor] | Mapping[str, Any] | None = None,
    target: TargetLike = "auto",
    dynamic_shapes: Any = None,
    *,
    params: Mapping[str, Any] | None = None,
    optimize: bool = True,
    skip_padding: bool | None = None,
) -> Any:
    """Compiles a model for inference, with a copy of its weights.

    Args:
        model: A module that `torch.export` can trace, or a Relax module, whose functions keep any
            schedules that they have.
        args: Example inputs on the model's device, by position or by name. A Relax module needs
            none, and nor does a stock language model, which is compiled with its cache.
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
    args = (args,) if isinstance(args, Tensor) else args or ()
    named = args if isinstance(args, Mapping) else {}
    if isinstance(model, tvm.IRModule):
        if dynamic_shapes is not None:
            raise ValueError("a Relax module has its shapes; give convert_to_relax dynamic_shapes")
        if not optimize:
            raise ValueError("a Relax module has its ops; give convert_to_relax optimize=False")
        if skip_padding is not None:
            raise ValueError("a Relax module has its ops; give convert_to_relax skip_padding")
    else:
        if params is not None:
            raise ValueError("params is for a Relax module; a PyTorch model has its own weights")
        if keeps_cache(model, named):
            return _compile_decoder(model, named, target, optimize, copies=True)
        program = trace(model, args, dynamic_shapes, optimize=optimize, skip_padding=skip_padding)
        return _compile_program(program, target)
    mod = lower(model, params, target)
    signature = signature_of(mod["main"])
    if args:
        signature.check(signature.bind(() if named else tuple(args), named))
    return _compile_lowered(mod, signature, target)


def export(
    model: torch.nn.Module,
    args: Tensor | Sequence[Tensor] | Mapping[str, Any] | None = None,
    *,
    path: str | os.PathLike[str],
    target: TargetLike = "auto",
    optimize: bool = True,
    **options: Any,
) -> None:
    """`compile(...).save(path)`, but a language model's weights are read one at a time."""
    check_writable(path)
    named = args if isinstance(args, Mapping) else {}
    if keeps_cache(model, named):
        _compile_decoder(model, named, resolve_target(target), optimize, copies=False).save(path)
    else:
        compile(model, args, target, optimize=optimize, **options).save(path)


def _compile_program(program: ExportedProgram, target: Target) -> CompiledModel:
    builder, loaders = relax.BlockBuilder(), Loaders()
    import_program(program, loaders, builder, "main", None, kernels_of(target))
    mod = lower(builder.finalize(), copies_of(loaders), target)
    return _compile_lowered(mod, signature_of(mod["main"]), target, rebuild=_rebuilder(program))


def _compile_decoder(
    model: torch.nn.Module, named: Mapping[str, Any], target: Target, optimize: bool, copies: bool
) -> CompiledDecoder:
    graphs, encode = graphs_for(model, named, None, grows=False), None
    step = _compile_graph(graphs.decoder, target, False, copies)
    if graphs.encoder is not None:
        encode = _compile_graph(graphs.encoder, target, optimize, copies)
        outputs = {"dict": [[name, TENSOR] for name in graphs.encoder.outputs]}
        encode.signature = dataclasses.replace(encode.signature, outputs=outputs)
    return CompiledDecoder(step, graphs.settings.to_json(), encode)


def _compile_graph(
    graph: Exportable, target: Target, optimize: bool, copies: bool
) -> CompiledModel:
    """Its weights stay inputs: as constants, TVM would copy them several times over."""
    shapes = tuple(dict.fromkeys(axes, Dim.DYNAMIC) for axes in graph.dynamic_axes())
    program = trace(graph.module, graph.examples(), shapes, optimize=optimize, skip_padding=False)
    builder, loaders, names = relax.BlockBuilder(), Loaders(graph.weights), [*graph.inputs]
    kernels = kernels_of(target)
    import_program(program, loaders, builder, "main", names, kernels, stores_transposes=True)
    mod = builder.finalize()
    loaded = [loaders[each.name] for each in list(mod["main"].params)[len(names) :]]
    mod["main"] = mod["main"].without_attr("num_input")
    mod = lower(mod, None, target)
    signature = signature_of(mod["main"])
    weights = [
        Weight(each.shape, each.dtype, functools.partial(_loaded, load, copies))
        for each, load in zip(signature.inputs[len(names) :], loaded, strict=True)
    ]
    signature = dataclasses.replace(signature, inputs=signature.inputs[: len(names)])
    weights = [each.loaded() for each in weights] if copies else weights
    return _compile_lowered(mod, signature, target, weights=weights)


def _loaded(load: Callable[[], Tensor], copies: bool) -> Any:
    return to_tvm(load(), copy=copies or None)


def _compile_lowered(
    mod: tvm.IRModule, signature: Signature, target: Target, **options: Any
) -> CompiledModel:
    machine = machine_for(target)
    if machine.gpu is not None:
        load_library()  # It lends the module workspaces that a CUDA graph can own.
    module = _build(schedule_by_default(mod, target), target)
    return CompiledModel(module, signature, machine, **options)


def _build(mod: tvm.IRModule, target: Target) -> Any:
    backend = cuda_pipeline if target.kind.name == "cuda" else cpu_pipeline
    passes = [*backend.dataflow_lower_passes(target), *backend.finalize_passes(target)]
    with target, exact_cuda_math():
        steps = tvm.transform.Sequential(passes)
        return relax.build(mod, target, relax_pipeline=steps, tir_pipeline=PIPELINE).jit()


def _rebuilder(program: ExportedProgram) -> Callable[[Any], Any]:
    spec = program.call_spec.out_spec
    return lambda outputs: spec.unflatten(tree_leaves(outputs))

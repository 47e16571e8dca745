"""From a PyTorch model to a Relax module and its weights."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import tvm
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument
from torch.nn.attention import SDPBackend, sdpa_kernel
from tvm import relax

from torch_kernels._torch_compat import tree_map_only
from torch_kernels.frontend.transformers._export import traceable
from torch_kernels.rewrite.export._program import rewritten
from torch_kernels.rewrite.padding._skipping import check_skip_padding
from tvm_bridge.importing._export import export, is_proven
from tvm_bridge.importing._interface import INTERFACE, describe_interface
from tvm_bridge.importing._kernels import Kernels
from tvm_bridge.importing._our_ops import (
    is_served,
    kernels_needed_by,
    our_calls,
    use_native_twins,
    use_references,
)
from tvm_bridge.importing._translation import translate
from tvm_bridge.importing._writes import calls_in_place, written_inputs
from tvm_bridge.importing.decompositions import decompose, expand_our_composites
from tvm_bridge.runtime._tensors import to_tvm

aten = torch.ops.aten

Params = dict[str, tvm.runtime.Tensor]
# Each gives a weight on the CPU, which may be the model's own memory.
Loaders = dict[str, Callable[[], Tensor]]

# The last of these functions that a module has, and that the target can run, becomes its `main`.
MAINS = {
    Kernels.NONE: "main",
    Kernels.ANY_GPU: "main_with_kernels",
    Kernels.HOPPER: "main_with_hopper_kernels",
}


def convert_to_relax(
    model: torch.nn.Module,
    input_shape: Sequence[int] | Tensor | Sequence[Tensor],
    input_name: str | Sequence[str] = "input0",
    *,
    dynamic_shapes: Any = None,
    optimize: bool = True,
    skip_padding: bool | None = False,
) -> tuple[tvm.IRModule, Params]:
    """Imports a model for inference, for any target.

    Args:
        model: A module that `torch.export` can trace. It is not changed.
        input_shape: The shape of its one input, which has the dtype of its weights. Or an example
            tensor, or a sequence of them.
        input_name: The inputs' names. One name for several inputs is numbered on: input0, input1.
        dynamic_shapes: As for `torch.export.export`.
        optimize: Moves the model's own computations onto our ops.
        skip_padding: As for `compile`, but off by default: only fixed sizes can be tuned.

    Returns:
        The module, and copies of the weights by their names in the model. `main` takes the inputs
        and then the weights, and has our ops as their references. If our library serves any of
        them, `main_with_kernels` calls it instead, and `main_with_hopper_kernels` also for the ops
        that need that GPU. `lower` picks one. The results start with the new values of the inputs
        that the model changes.

    Raises:
        NotImplementedError: TVM cannot import an operator, which the message names.
    """
    args = _examples(model, input_shape)
    names = _input_names(input_name, len(args))
    program = trace(model, args, dynamic_shapes, optimize=optimize, skip_padding=skip_padding)
    builder, loaders = relax.BlockBuilder(), Loaders()
    served = filter(is_served, our_calls(program.graph_module))
    for kernels in sorted({Kernels.NONE, *map(kernels_needed_by, served)}, reverse=True):
        import_program(program, loaders, builder, MAINS[kernels], names, kernels)
    return builder.finalize(), copies_of(loaders)


def copies_of(loaders: Loaders) -> Params:
    return {name: to_tvm(load(), copy=True) for name, load in loaders.items()}


def trace(
    model: torch.nn.Module,
    args: Sequence[Tensor] | Mapping[str, Any],
    dynamic_shapes: Any,
    *,
    optimize: bool,
    skip_padding: bool | None = None,
) -> ExportedProgram:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    named, args = (dict(args), ()) if isinstance(args, Mapping) else ({}, tuple(args))
    tensors = args or [x for x in named.values() if not isinstance(x, bool | int | float | None)]
    if not tensors or not all(isinstance(each, Tensor) for each in tensors):
        kinds = ", ".join(type(each).__name__ for each in tensors)
        raise TypeError(f"the example inputs are ({kinds}), but must be one or more tensors")
    check_skip_padding("tvm_bridge", skip_padding, is_rewritten=optimize)
    if named and isinstance(dynamic_shapes, Mapping):
        dynamic_shapes = dict.fromkeys(named) | dict(dynamic_shapes)
    # Copies, because torch.export takes a tensor that is given twice for one input.
    args, named = tree_map_only(Tensor, _dense_copy, (args, named))
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        with traceable(model):
            program = export(model, args, named, dynamic_shapes)
        program = expand_our_composites(rewritten(program, skip_padding) if optimize else program)
    use_native_twins(program.graph_module)
    return program


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def import_program(
    program: ExportedProgram,
    loaders: Loaders,
    builder: relax.BlockBuilder,
    function: str,
    names: Sequence[str] | None,
    kernels: Kernels,
    *,
    stores_transposes: bool = False,
) -> None:
    """Translates `program` into `builder`, as `function`. Adds its weights to `loaders`.

    The ops that become references stay so in `program`: import it with the most kernels first.
    `stores_transposes` is for weights that will not be bound, which would fold those.
    """
    use_references(program.graph_module, kernels)
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        program = decompose(program)
    written = written_inputs(program)
    graph = program.graph
    for node in filter(is_proven, list(graph.nodes)):
        graph.erase_node(node)
    graph.eliminate_dead_code()

    placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
    given = (x.arg for x in program.graph_signature.input_specs if x.kind is InputKind.USER_INPUT)
    user_inputs = [placeholders[each.name] for each in given if isinstance(each, TensorArgument)]
    names = names or [node.name for node in user_inputs]
    inputs = {name: [node] for name, node in zip(names, user_inputs, strict=True)}
    weights = _collect_weights(program, placeholders, loaders)
    if stores_transposes:
        _store_transposes(weights, loaders)
    if clashes := inputs.keys() & weights.keys():
        raise ValueError(f"an input and a weight are both named {clashes.pop()!r}")
    positions = list(map(user_inputs.index, written))
    attrs = {"num_input": len(inputs), INTERFACE: describe_interface(program, positions)}
    translate(graph, inputs | weights, calls_in_place(written), attrs, builder, function)


def _collect_weights(
    program: ExportedProgram, placeholders: dict[str, fx.Node], loaders: Loaders
) -> dict[str, list[fx.Node]]:
    """The placeholders of each weight in use. Tied weights are stored once."""
    tensors: dict[str, Any] = {**program.state_dict, **program.constants}
    first_names: dict[Hashable, str] = {}
    weights: dict[str, list[fx.Node]] = {}
    for spec in program.graph_signature.input_specs:
        node = placeholders[spec.arg.name]
        if spec.kind is InputKind.USER_INPUT or not node.users:
            continue
        assert spec.target is not None
        tensor = tensors[spec.target].detach()
        identity = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        name = first_names.setdefault(identity, spec.target)
        weights.setdefault(name, []).append(node)
        loaders.setdefault(name, tensor.cpu)
    return weights


def _store_transposes(weights: dict[str, list[fx.Node]], loaders: Loaders) -> None:
    for name, nodes in list(weights.items()):
        users = [user for node in nodes for user in node.users]
        transposes = [x for x in users if x.target is aten.permute.default and x.args[1] == [1, 0]]
        if transposes:
            weights[f"{name}.T"] = transposes
            loaders[f"{name}.T"] = functools.partial(lambda load: load().T, loaders[name])
        if len(transposes) == len(users):
            del weights[name], loaders[name]


def _examples(model: torch.nn.Module, given: Any) -> Sequence[Tensor]:
    if isinstance(given, Tensor):
        return (given,)
    if not all(isinstance(size, int) for size in given):
        return tuple(given)
    tensors = [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
    return (like.new_zeros(tuple(given)),)


def _input_names(given: str | Sequence[str], count: int) -> list[str]:
    if isinstance(given, str):
        stem = given.removesuffix("0")
        return [given, *(f"{stem}{index}" for index in range(1, count))]
    if len(given) != count or len(set(given)) != count:
        raise ValueError(f"input_name is {list(given)}, but needs {count} different names")
    return list(given)

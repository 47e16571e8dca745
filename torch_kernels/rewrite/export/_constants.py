"""Folds batch norms and quantises weights once, so that an exported model's runtime never does."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument

from torch_kernels.rewrite.graph._effects import is_pure, is_random, storages, written_by
from torch_kernels.rewrite.graph._nodes import arguments, op_of, ours, value

# The operands that are worth storing, and the names that they get beside the layer's weight.
_STORED = {
    ours.conv2d: {"weight": "folded_weight", "bias": "folded_bias"},
    ours.scaled_gemm: {"b": "quantized_weight", "scale_b": "weight_scale"},
}


def store_computed_weights(program: ExportedProgram) -> None:
    """Makes buffers of those of the operands that are computed from weights alone."""
    written = set().union(*map(written_by, program.graph.nodes))
    weights = _unchanging_inputs(program, written)
    for node in [node for node in program.graph.nodes if op_of(node) in _STORED]:
        layer, values = None, dict[fx.Node, Any]()
        for parameter, name in _STORED[op_of(node)].items():
            operand = arguments(node)[parameter]
            steps = _steps_to(operand, weights) if operand is not None else []
            if len(steps) < 2 or storages(*steps) & written:
                continue
            sources = [step for step in steps if step in weights]
            largest = max(sources, key=lambda source: value(source).dim())
            layer = _prefix_for(weights[largest][0]) if layer is None else layer
            values |= {source: weights[source][1] for source in sources}
            buffer = _add_buffer(program, layer + name, _evaluate(steps, values), operand)
            operand.replace_all_uses_with(buffer)
            for step in reversed(steps):
                if step not in weights and not step.users:
                    program.graph.erase_node(step)
    program.graph_module.recompile()


def _prefix_for(name: str) -> str:
    return name.removesuffix("weight") if name.endswith("weight") else f"{name}_"


def _unchanging_inputs(
    program: ExportedProgram, written: set[int]
) -> dict[fx.Node, tuple[str, Tensor]]:
    """The name and the value of each weight that no call writes."""
    tensors = {**program.state_dict, **program.constants}
    returned = {spec.target for spec in program.graph_signature.output_specs}
    inputs = program.graph.find_nodes(op="placeholder")
    return {
        node: (spec.target, tensor)
        for node, spec in zip(sorted(inputs), program.graph_signature.input_specs, strict=True)
        if spec.target and isinstance(tensor := tensors.get(spec.target), Tensor)
        if spec.target not in returned and not storages(node) & written
    }


def _steps_to(result: fx.Node, weights: dict[fx.Node, Any]) -> list[fx.Node]:
    """The nodes from weights to `result`, in order. There are none if anything else affects it."""
    found, pending = {result}, [result]
    while pending:
        node = pending.pop()
        if node not in weights and not _is_repeatable(node):
            return []
        pending += (each for each in node.all_input_nodes if each not in found)
        found.update(node.all_input_nodes)
    return sorted(found) if found & weights.keys() else []


def _is_repeatable(node: fx.Node) -> bool:
    # An output keeps its node, by whose name the program's signature knows it.
    is_kept = any(user.op == "output" for user in node.users)
    return is_pure(node) and not is_random(node) and not is_kept


@torch.no_grad()
def _evaluate(steps: list[fx.Node], values: dict[fx.Node, Any]) -> Tensor:
    for node in steps:
        if node not in values:
            target: Any = node.target
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = target(*args, **kwargs)
    result: Tensor = values[steps[-1]]
    return result.detach()


def _add_buffer(program: ExportedProgram, name: str, tensor: Tensor, like: fx.Node) -> fx.Node:
    while name in program.state_dict or name in program.constants:
        name += "_"
    specs = program.graph_signature.input_specs
    position = sum(spec.kind in (InputKind.TOKEN, InputKind.PARAMETER) for spec in specs)
    with program.graph.inserting_before(list(program.graph.nodes)[position]):
        node: fx.Node = program.graph.placeholder(f"b_{name.replace('.', '_')}")
    node.target, node.meta["val"] = node.name, value(like)
    specs.insert(position, InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, True))
    program.state_dict[name] = tensor
    return node

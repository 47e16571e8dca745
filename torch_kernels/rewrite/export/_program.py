"""The rewrite of an exported program, which both bridges apply."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from torch_kernels._torch_compat import shape_config, tree_leaves
from torch_kernels.ops._core._operands import typical
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite._pass import rewrite
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.export._constants import store_computed_weights
from torch_kernels.rewrite.export._sequence_major import drop_head_transposes
from torch_kernels.rewrite.graph._effects import Mode
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import is_tensor, value
from torch_kernels.rewrite.padding._own_counts import OwnCounts
from torch_kernels.rewrite.padding._skipping import Options, skip_padding
from torch_kernels.rewrite.patterns.lookups import outer_index, shared_embeddings


def rewritten(program: ExportedProgram, skips_padding: bool | None = None) -> ExportedProgram:
    """A program on our ops, for a runtime whose tensors are all contiguous.

    It shares its weights with `program`, which stays as it was.
    """
    program = _copy_graphs(program)
    # As in torch.onnx.export. Otherwise a dynamic size that was traced at 1 becomes a constant.
    with shape_config.patch(backed_size_oblivious=True):
        _apply(shared_embeddings, program.graph_module)
        rewrite(program.graph_module, Target.EXPORT)
        if skips_padding is not False:
            _skip_padding(program.graph_module, always=bool(skips_padding))
        _drop_copies(program)
    store_computed_weights(program)
    return program


def _skip_padding(module: fx.GraphModule, *, always: bool) -> None:
    def named() -> list[Any]:
        """The nodes that a program's signature knows by their names."""
        ends = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args
        return [each for each in tree_leaves(ends) if isinstance(each, fx.Node)]

    tensors = [value(node) for node in module.graph.find_nodes(op="placeholder") if is_tensor(node)]
    # PyTorch would make a constant of such a size, in any view that the stage tries out.
    if any(
        isinstance(size, torch.SymInt) and typical(size) == 1 for x in tensors for size in x.shape
    ):
        if always:
            raise ValueError("skip_padding=True needs examples whose dynamic sizes are at least 2")
        return
    names = [node.name for node in named()]
    unseen = range(len(tree_leaves(module.graph.output_node().args)) * always)
    options = Options(unseen, always)
    # What the stage only tries out may have sizes that the trace cannot tell.
    with (
        tensors[0].fake_mode.shape_env.ignore_fresh_unbacked_symbols()
        if tensors
        else contextlib.nullcontext()
    ):
        reasons = [x.reason for x in skip_padding(module, Target.EXPORT, OwnCounts(), options)]
    if always and None not in reasons:
        reason = next(iter(reasons), "no attention has a mask that hides padding")
        warnings.warn(f"skip_padding=True has no effect: {reason}.", stacklevel=5)
    for node, name in zip(named(), names, strict=True):
        node.name = name


def _drop_copies(program: ExportedProgram) -> None:
    inputs = program.graph.find_nodes(op="placeholder")
    user_inputs = set(program.graph_signature.user_inputs)
    weights = {node for node in inputs if node.name not in user_inputs}
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            _apply(outer_index, module)
            drop_head_transposes(module.graph, weights)
            module.recompile()


def _apply(pattern: Callable[[Graph, fx.Node], None], module: fx.GraphModule) -> None:
    graph = Graph(module, Target.EXPORT, Mode.current())
    for node in list(module.graph.nodes):
        # An output keeps its node, by whose name the program's signature knows it.
        if node.users and all(user.op != "output" for user in node.users):
            with contextlib.suppress(Declined):
                graph.attempt(pattern, node)


def _copy_graphs(program: ExportedProgram) -> ExportedProgram:
    tensors = tree_leaves((program.state_dict, program.constants, program.example_inputs))
    with warnings.catch_warnings():
        # PyTorch warns of its own use of a class when it copies the program.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        return copy.deepcopy(program, {id(tensor): tensor for tensor in tensors})

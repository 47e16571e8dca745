"""The rewrite of an exported program, which both bridges apply."""

import contextlib
import copy
import warnings
from collections.abc import Callable

from torch import fx
from torch.export import ExportedProgram

from torch_kernels._torch_compat import shape_config, tree_leaves
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite._pass import rewrite
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.export._constants import store_computed_weights
from torch_kernels.rewrite.export._sequence_major import drop_head_transposes
from torch_kernels.rewrite.graph._effects import Mode
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.patterns.lookups import outer_index, shared_embeddings


def rewritten(program: ExportedProgram) -> ExportedProgram:
    """A program on our ops, for a runtime whose tensors are all contiguous.

    It shares its weights with `program`, which stays as it was.
    """
    program = _copy_graphs(program)
    # As in torch.onnx.export. Otherwise a dynamic size that was traced at 1 becomes a constant.
    with shape_config.patch(backed_size_oblivious=True):
        _apply(shared_embeddings, program.graph_module)
        rewrite(program.graph_module, Target.EXPORT)
        _drop_copies(program)
    store_computed_weights(program)
    return program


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

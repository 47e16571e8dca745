"""The inputs that a model changes. In its graph, their new values are the first results."""

from collections.abc import Iterable

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from torch_kernels.ops._core._registration import ROWS

aten = torch.ops.aten

_OF_THE_CALLER = OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION


def written_inputs(program: ExportedProgram) -> list[fx.Node]:
    """In the order of their results. Raises if the model also changes its own state."""
    specs = program.graph_signature.output_specs
    if changed := [str(spec.target) for spec in specs if spec.kind not in _OF_THE_CALLER]:
        raise NotImplementedError(
            f"the model changes {', '.join(changed[:3])} in place, which a compiled model cannot. "
            "If it is in training mode, call model.eval() first. Make a cache an input."
        )
    inputs = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    return [inputs[name] for name in program.graph_signature.user_inputs_to_mutate.values()]


def calls_in_place(written: Iterable[fx.Node]) -> set[fx.Node]:
    """The calls of our library that update one of `written`, whose old value nothing else reads."""
    calls = set()
    for value in written:
        readers = [user for user in value.users if user.target is not aten.sym_size.int]
        if len(readers) == 1 and _updates(readers[0], value):
            calls.add(readers[0])
    return calls


def _updates(call: fx.Node, value: fx.Node) -> bool:
    if call.target not in ROWS or not isinstance(call.meta["val"], Tensor):
        return False
    return ROWS[call.target].written == [i for i, arg in enumerate(call.args) if arg is value]

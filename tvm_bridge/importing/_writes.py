"""The inputs that a model changes. In its graph, their new values are the first results."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from torch_kernels.ops._core._registration import ROWS
from torch_kernels.rewrite.graph._nodes import equal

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
    """The calls of our library that update only `written`, whose old values nothing else reads."""
    readers = {
        value: [x for x in value.users if not _reads_only_shape(x, value)] for value in written
    }

    def is_in_place(call: fx.Node) -> bool:
        updated: list[Any] = [call.args[position] for position in ROWS[call.target].written]
        owns_them = all(readers.get(x) == [call] and call.args.count(x) == 1 for x in updated)
        return bool(updated) and owns_them and _orders_its_readers(call, len(updated))

    calls = {call for each in readers.values() for call in each if call.target in ROWS}
    return set(filter(is_in_place, calls))


def _reads_only_shape(user: fx.Node, value: fx.Node) -> bool:
    is_placing = user.target is torch.ops.Kernels.place_tokens.default
    return user.target is aten.sym_size.int or (is_placing and user.args.index(value) == 2)


def _orders_its_readers(call: fx.Node, updated: int) -> bool:
    """With several outputs, Relax sees only that the last comes from the call."""
    if isinstance(call.meta["val"], Tensor):
        return True
    others = [item for item in call.users if item.args[1] != updated]
    return all(map(_is_only_returned, others)) and len(others) < len(call.users)


def _is_only_returned(value: fx.Node) -> bool:
    """A `copy_` leaves these, for which no kernel runs."""
    copying = aten.expand.default, aten.clone.default

    def is_harmless(user: fx.Node) -> bool:
        is_same = user.target in copying and equal(user.meta["val"].shape, value.meta["val"].shape)
        return user.op == "output" or (is_same and _is_only_returned(user))

    return all(map(is_harmless, value.users))

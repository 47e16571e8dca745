"""`torch.export`, without its refusal of guards that always hold.

Some views have a stride such as `min(32 * length, 64 * length)`, which PyTorch cannot simplify. It
then rejects a named `Dim` for a guard that is true at every size, as in a stock Llama.
"""

import functools
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from torch_kernels._torch_compat import SymbolicMax, SymbolicMin, UserError, UserErrorType

aten = torch.ops.aten


def export(
    model: torch.nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any], shapes: Any
) -> ExportedProgram:
    trace = functools.partial(
        torch.export.export, model, args, kwargs, dynamic_shapes=shapes, strict=False
    )
    try:
        return trace()
    except UserError as error:
        if error.error_type != UserErrorType.CONSTRAINT_VIOLATION:
            raise
        program = trace(prefer_deferred_runtime_asserts_over_guards=True)
        # One that can fail is a mistake in the dynamic shapes.
        checks = program.graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
        if not all(_always_holds(check.args[0]) for check in checks):
            raise
        return program


def is_proven(node: fx.Node) -> bool:
    """Whether it is an assertion that the compiled model need not check."""
    if node.target is aten._assert_scalar.default:
        return _always_holds(node.args[0])
    return node.target is aten._assert_tensor_metadata.default


def _always_holds(condition: Any) -> bool:
    value = condition.meta["val"] if isinstance(condition, fx.Node) else condition
    if isinstance(value, bool):
        return value
    expression = value.node.expr.replace(SymbolicMin, sympy.Min).replace(SymbolicMax, sympy.Max)
    return sympy.simplify(expression) is sympy.true

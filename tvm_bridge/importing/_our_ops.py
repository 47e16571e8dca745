"""Chooses, for each call of one of our ops, between the native library and the op's reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_kernels._gpu import HOPPER
from torch_kernels.ops._core._registration import ROWS
from torch_kernels.ops._core._row import JitRow, NativeRow, Row
from torch_kernels.ops._core._support import Backend, Operand, for_call, may_export
from torch_kernels.rewrite.export._references import run_reference
from tvm_bridge.importing._kernels import OLDEST_ARCH, Kernels

# Of the packed functions that the native library registers.
LIBRARY_PREFIX = "torch_kernels."


def use_native_twins(module: fx.GraphModule) -> None:
    """Makes the ops that exist only in Python call the native ops with their meaning."""
    for node in our_calls(module):
        row = ROWS[node.target]
        if isinstance(row, JitRow) and row.native_twin is not None:
            node.args, node.kwargs = tuple(row.twin_arguments(*all_arguments(node))), {}
            node.target = row.native_twin.op


def use_references(module: fx.GraphModule, kernels: Kernels) -> None:
    """Makes the calls that `kernels` do not serve run references, which a trace spells out."""
    for node in our_calls(module):
        if not is_served(node) or kernels < kernels_needed_by(node):
            node.args, node.kwargs = tuple(all_arguments(node)), {}
            node.target = _as_function(ROWS[node.target])
    for each in _graph_modules(module):
        each.recompile()


def our_calls(module: fx.GraphModule) -> list[fx.Node]:
    """Those in its `no_grad` and autocast regions too."""
    nodes = (node for each in _graph_modules(module) for node in each.graph.nodes)
    return [node for node in nodes if node.op == "call_function" and node.target in ROWS]


def _graph_modules(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def op_name(node: fx.Node) -> str:
    return str(ROWS[node.target].op._schema.name.rpartition("::")[2])


def all_arguments(node: fx.Node) -> list[Any]:
    """One argument for each parameter of the op, in order."""
    op: Any = ROWS[node.target].op if node.target in ROWS else node.target
    parameters = op._schema.arguments
    rest = parameters[len(node.args) :]
    values = [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]
    return [
        float(value) if isinstance(value, int) and str(each.type) == "float" else value
        for each, value in zip(parameters, values, strict=True)
    ]


def kernels_needed_by(node: fx.Node) -> Kernels:
    return Kernels.ANY_GPU if is_served(node, OLDEST_ARCH) else Kernels.HOPPER


def is_served(node: fx.Node, arch: int = HOPPER) -> bool:
    """Whether the library serves the call on such a GPU, at every size that the graph allows.

    The core's choices tell a size of 1 from the larger ones, and a dynamic size is traced at 2 or
    more, so the traced sizes speak for all.
    """
    # Private ops may change between releases, and a saved model outlives those.
    if not isinstance(ROWS[node.target], NativeRow) or op_name(node).startswith("_"):
        return False
    values = [arg.meta["val"] if isinstance(arg, fx.Node) else arg for arg in all_arguments(node)]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    dtypes = [value for value in values if isinstance(value, torch.dtype)]
    if any(isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) for value in values):
        return False
    if any(None in _traced_shape(tensor) for tensor in tensors):
        return False
    if not may_export([*dtypes, *(tensor.dtype for tensor in tensors)]):
        return False
    return for_call(op_name(node), map(_example, values), arch).backend != Backend.NONE


def _traced_shape(tensor: torch.Tensor) -> list[Any]:
    """None stands for a size that depends on data."""
    sizes: list[Any] = list(tensor.shape)
    return [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]


def _example(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return Operand(value.dtype, tuple(_traced_shape(value)))


def _as_function(row: Row) -> Callable[..., Any]:
    """FX needs a target with a name, which a partial lacks."""
    names = [parameter.name for parameter in row.op._schema.arguments]

    def reference(*args: Any) -> Any:
        return run_reference(row.portable, dict(zip(names, args, strict=True)))

    return reference

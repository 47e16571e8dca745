"""Reduces a program to primitives: by PyTorch's decompositions, and by some of our own."""

import warnings
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from torch_kernels._torch_compat import DispatchKey, get_decompositions
from tvm_bridge.importing.decompositions import (
    _layers,
    _resampling,
    _scatters,
    _spellings,
    _statistics,
)
from tvm_bridge.importing.primitives import primitive_for

aten = torch.ops.aten

_COMPOSITE = DispatchKey.CompositeImplicitAutograd

# PyTorch has a decomposition of each, which export does not use by default.
_ALSO_PYTORCHS = [
    aten._native_batch_norm_legit.no_stats,
    aten.addmv,
    aten.grid_sampler_2d,
    aten.leaky_relu,
    aten.linalg_vector_norm,
    aten.split_with_sizes,
]


def decompose(program: ExportedProgram) -> ExportedProgram:
    table = torch.export.default_decompositions().materialize()
    table = {
        op: function
        for op, function in table.items()
        # Such a kernel picks the overload that the primitive stands for.
        if primitive_for(op) is None or op.has_kernel_for_dispatch_key(_COMPOSITE)
    }
    table |= get_decompositions(_ALSO_PYTORCHS)
    for module in _layers, _resampling, _scatters, _spellings, _statistics:
        table |= module.DECOMPOSITIONS
    return _run_decompositions(program, table)


def expand_our_composites(program: ExportedProgram) -> ExportedProgram:
    """Replaces those of our ops that only call others, or work in place, with plain rows."""
    graphs = [x.graph for x in program.graph_module.modules() if isinstance(x, fx.GraphModule)]
    targets: list[Any] = [node.target for graph in graphs for node in graph.nodes]
    ours = [target for target in targets if getattr(target, "namespace", None) == "Kernels"]
    composites = {op for op in ours if op.has_kernel_for_dispatch_key(_COMPOSITE)}
    if not composites and not any(op._schema.is_mutable for op in ours):
        return program
    defaults = torch.export.default_decompositions()
    return _run_decompositions(program, {op: defaults[op] for op in composites})


def _run_decompositions(program: ExportedProgram, table: Any) -> ExportedProgram:
    with warnings.catch_warnings():
        # PyTorch warns of its own use of a class when it copies the program.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        decomposed: ExportedProgram = program.run_decompositions(table)
    return decomposed

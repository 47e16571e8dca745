"""In a backward graph, a norm rounds its gradient to FP8 for the layer before it."""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import map_arg

from torch_kernels.ops._core._operands import typical
from torch_kernels.ops.fp8 import _blocks
from torch_kernels.rewrite.graph._nodes import (
    arguments,
    aten,
    calls,
    dtype,
    equal,
    operands,
    ours,
    shape,
    source,
    value,
)

_WIDEST_ROW_BYTES = 32768


def round_in_norms(module: fx.GraphModule) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=ours._fp8_quantize.default):
        matrix, *others, is_weight, _, _ = operands(node)
        item, is_shared = matrix, len(matrix.users) > 1
        while calls(item, aten.view, torch.ops.prims.convert_element_type):
            item = source(item)
            is_shared |= len(item.users) > 1
        if is_weight or any(others) or not calls(item, operator.getitem):
            continue
        if calls(source(item), ours._norm_backward) and _can_round(item, matrix, is_shared):
            _round(source(item), node)
            graph.eliminate_dead_code()
    module.recompile()


def _can_round(item: Node, matrix: Node, is_shared: bool) -> bool:
    """The blocks take the place of the norm's second output, a copy of its first."""
    given, width = arguments(source(item)), shape(item)[-1]
    return bool(
        (given["copy_dtype"] is None or (item.args[1] == 1 and not is_shared))
        and item.args[1] in (0, 1)
        and (not given["wants_weight"] or given["bias_dtype"] in (None, dtype(given["weight"])))
        and given["dims"] == 1
        and equal(shape(matrix)[1:], [width])
        and typical(width) * dtype(given["x"]).itemsize <= _WIDEST_ROW_BYTES
    )


def _round(norm: Node, rounding: Node) -> None:
    def call(op: Any, *args: Any) -> Node:
        new, values = norm.graph.call_function(op, args), map_arg(args, value)
        with value(source(norm)).fake_mode:
            new.meta = norm.meta | {"val": op(*values), "eager_input_vals": (values, {})}
        return new

    given = arguments(norm) | {"copy_dtype": operands(rounding)[-1]}
    with norm.graph.inserting_before(norm):
        fused = call(_blocks.norm_backward, *given.values())
        of_x, rows, columns, stacked = (call(operator.getitem, fused, i) for i in range(4))
        for item in list(norm.users):
            if item.args[1] == 0:
                item.replace_all_uses_with(of_x)
            elif item.args[1] != 1:
                row = int(item.args[1] == 3 and given["wants_weight"])
                item.replace_all_uses_with(call(aten.select.int, stacked, 0, row))
    # The products read no row past the last, so the first copy needs no padding.
    for item in list(rounding.users):
        item.replace_all_uses_with(columns if item.args[1] else rows)

"""The slice that cuts a graph's tokens down to those that it computes."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

from ort_bridge._format import COUNTING_NODE
from torch_kernels.rewrite.padding._own_counts import prefix

_op: Any = opset18  # Its annotations are for scripts, not for the exporter's values.

PREFIX_TRANSLATION: dict[Callable[..., Any], Callable[..., Any]] = {
    prefix: lambda x, count: _op.Slice(x, _op.Constant(value_ints=[0]), count),
    # The trace reads its size by this, which the exporter lacks.
    torch.ops.aten.sym_numel.default: lambda x: _op.Size(x),  # noqa: PLW0108
}


def name_prefixes(model: ir.Model) -> None:
    for index, node in enumerate(model.graph):
        origin = node.metadata_props.get("pkg.torch.onnx.fx_node", "")
        if node.op_type == "Slice" and f"target=torch.ops.{prefix}" in origin:
            node.name = f"{COUNTING_NODE}_{index}"

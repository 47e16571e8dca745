"""Keeps FP8 and bfloat16 values away from the standard operators that cannot take them."""

from collections.abc import Iterable

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

_FLOAT8 = ir.DataType.FLOAT8E4M3FN
_OLDEST_OPSET = 19

# They only move elements. ONNX gives some of them FP8 in later opsets, and ONNX Runtime fewer.
_MOVING = {
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "GatherElements",
    "GatherND",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
    "Where",
}

# The CPU provider has no others for bfloat16.
_FOR_BFLOAT16 = _MOVING - {"Expand", "Tile", "Where"} | {
    *("Cast", "CastLike", "Identity", "If", "Loop", "Reshape", "Scan", "Shape", "Size"),
}


def widen_bfloat16(model: ir.Model) -> None:
    """Makes the others compute in float32, as PyTorch's kernels do inside."""
    narrow = ir.DataType.BFLOAT16
    for node in list(model.graph):
        is_narrow = any(value is not None and value.dtype == narrow for value in node.inputs)
        if is_narrow and node.domain == "" and node.op_type not in _FOR_BFLOAT16:
            _widen(node, narrow, ir.DataType.FLOAT, {})
    NameFixPass()(model)


def widen_float8_moves(nodes: Iterable[ir.Node], opset: int) -> None:
    """Makes such operators move float16 instead, which holds every FP8 value exactly."""
    widened: dict[ir.Value, ir.Value] = {}
    for node in list(nodes):
        if not any(map(_is_float8, (*node.inputs, *node.outputs))):
            continue
        if opset < _OLDEST_OPSET:
            raise ValueError(
                f"opset_version is {opset}, but node {node.name!r} has an FP8 tensor, which needs "
                f"{_OLDEST_OPSET} or later"
            )
        if node.domain == "" and node.op_type in _MOVING:
            _widen(node, _FLOAT8, ir.DataType.FLOAT16, widened)
    for narrow in widened:
        cast = narrow.producer()
        if not narrow.uses() and not narrow.is_graph_output() and cast and cast.graph is not None:
            cast.graph.remove(cast, safe=True)


def _widen(
    node: ir.Node, old: ir.DataType, new: ir.DataType, widened: dict[ir.Value, ir.Value]
) -> None:
    """`widened` has the wide source of each result so far, so that a chain is cast once."""
    for index, narrow in enumerate(node.inputs):
        if narrow is not None and narrow.dtype == old:
            if narrow not in widened:
                node.prepend(cast := cast_to(narrow, new))
            node.replace_input_with(index, widened.get(narrow) or cast.outputs[0])
    for wide in [value for value in node.outputs if value.dtype == old]:
        node.append(cast := cast_to(wide, old))
        (narrow,) = cast.outputs
        ir.convenience.replace_all_uses_with(wide, narrow, replace_graph_outputs=True)
        cast.replace_input_with(0, wide)
        narrow.name, wide.name = wide.name, f"{wide.name}_{new.name.lower()}"
        wide.type = ir.TensorType(new)
        widened[narrow] = wide


def cast_to(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    name = f"{value.name}_as_{dtype.name.lower()}"
    result = ir.Value(name=name, shape=value.shape, type=ir.TensorType(dtype))
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=name)


def _is_float8(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == _FLOAT8

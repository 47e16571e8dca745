"""Learns the dtypes and shapes of a graph's values by running it.

ONNX's own inference loses them at the first reshape to computed sizes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from ort_bridge._optional import require
from ort_bridge.rewriting.editor import is_used, kind, scalar, size_named

Sample = Mapping[str, NDArray[Any]]

_FIRST_VALUE = "torch_kernels.first_value"
# What these give may not be a tensor that can be sliced.
_OPAQUE = "Sequence", "Optional", "If", "Loop", "QuantizeLinear", "ZipMap", "Constant"
_ARITHMETIC = "Cast", "Div", "Gather", "Mul", "Pow", "Reciprocal", "Slice", "Sqrt", "Squeeze"


def stock_session(path: Path, *, optimizes: bool = True) -> Any:
    onnxruntime = require("onnxruntime", "ort_bridge.optimize")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def probe(model: ir.Model, samples: Sequence[Sample], folder: Path) -> None:
    """Gives the values their dtypes, and shapes in the terms of `editor`."""
    graph = model.graph
    values = [each for each in graph.inputs if each.name in samples[0]]
    for node in graph:
        if not any(word in node.op_type for word in _OPAQUE) or kind(node) == "ConstantOfShape":
            values += filter(is_used, node.outputs)
    constants = [ir.node("Constant", [], {"value_ints": [each]}) for each in (-1, 0, 1)]
    flat, start, end = (each.outputs[0] for each in constants)
    shapes = [ir.node("Shape", [each]) for each in values]
    vectors = [ir.node("Reshape", [each, flat]) for each in values]
    firsts = [ir.node("Slice", [each.outputs[0], start, end]) for each in vectors]
    added, outputs = [*constants, *shapes, *vectors, *firsts], list(graph.outputs)
    for index, node in enumerate(added):
        node.name = node.outputs[0].name = f"torch_kernels/probe_{index}"
    graph.extend(added)
    graph.outputs.extend(node.outputs[0] for node in (*shapes, *firsts))
    ir.save(model, folder / "probe.onnx", external_data="probe.data")
    while len(graph.outputs) > len(outputs):
        graph.outputs.pop()
    graph.remove(added, safe=True)

    session = stock_session(folder / "probe.onnx", optimizes=False)
    names = [node.name for node in (*shapes, *firsts)]
    results = list(zip(*(session.run(names, sample) for sample in samples), strict=True))
    for value, sizes, first in zip(values, results, results[len(values) :], strict=False):
        value.shape = _named(sizes)
        if first[0].dtype != object:
            value.dtype = ir.DataType.from_numpy(first[0].dtype)
        if len({each.tobytes() for each in first}) == 1 and first[0].size:
            value.meta[_FIRST_VALUE] = first[0].item()


def first_value(value: ir.Value) -> float | None:
    """Of a constant, or of one number that the graph computes from sizes that do not change."""
    if value.shape is None or value.const_value is not None:
        return scalar(value)
    is_one = value.shape.is_static() and math.prod(value.shape.numpy()) == 1
    return value.meta.get(_FIRST_VALUE) if is_one and _follows_from_sizes(value) else None


def _follows_from_sizes(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or kind(node) == "Shape":
        return not value.is_graph_input()
    return kind(node) in _ARITHMETIC and all(map(_follows_from_sizes, filter(None, node.inputs)))


def _named(shapes: Sequence[NDArray[Any]]) -> ir.Shape | None:
    if len({len(each) for each in shapes}) > 1:
        return None
    axes: Iterator[Any] = zip(*(each.tolist() for each in shapes), strict=True)
    return ir.Shape(map(size_named, axes))

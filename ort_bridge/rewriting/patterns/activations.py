"""Knows an activation by its values, however it is spelled."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ort_bridge.rewriting.editor import (
    FLOATS,
    Declined,
    Editor,
    attributes_of,
    inputs_of,
    kind,
    require,
    scalar,
    shape_of,
)

GELU, GELU_TANH, RELU, SILU, QUICK_GELU, SQUARED_RELU = range(1, 7)

_POINTS = np.concatenate([np.linspace(-8, 8, 161), [-200, 200]])
# Constants in float16 stay within it, and the two forms of GELU are twice as far apart.
_TOLERANCE = 2e-4
_DEEPEST = 9

_erf = np.vectorize(math.erf)


def _sigmoid(x: Any) -> Any:
    return (1 + np.tanh(x / 2)) / 2


_ACTIVATIONS: dict[int, Callable[[Any], Any]] = {
    GELU: lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    GELU_TANH: lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    RELU: lambda x: np.maximum(x, 0),
    SILU: lambda x: x * _sigmoid(x),
    QUICK_GELU: lambda x: x * _sigmoid(1.702 * x),
    SQUARED_RELU: lambda x: np.maximum(x, 0) ** 2,
}
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Cast": lambda x, **_: x,
    "Div": np.divide,
    "Erf": _erf,
    "Gelu": lambda x, approximate="": _ACTIVATIONS[GELU_TANH if approximate == "tanh" else GELU](x),
    "Mul": np.multiply,
    "Pow": np.power,
    "Relu": _ACTIVATIONS[RELU],
    "Sigmoid": _sigmoid,
    "Swish": lambda x, alpha=1: x * _sigmoid(alpha * x),
    "Tanh": np.tanh,
    "com.microsoft.FastGelu": _ACTIVATIONS[GELU_TANH],
    "com.microsoft.Gelu": _ACTIVATIONS[GELU],
    "com.microsoft.QuickGelu": lambda x, alpha=1.702: x * _sigmoid(alpha * x),
}
_EXPECTED = {code: function(_POINTS) for code, function in _ACTIVATIONS.items()}


class Activation(NamedTuple):
    code: int
    x: ir.Value
    nodes: set[ir.Node]


def activation_of(result: ir.Value) -> Activation:
    for x in dict.fromkeys(_ancestors(result, _DEEPEST)):
        nodes: set[ir.Node] = set()
        with np.errstate(all="ignore"):
            found = _evaluate(result, x, nodes, _DEEPEST)
        for code, expected in _EXPECTED.items() if shape_of(x) == shape_of(result) else ():
            if np.allclose(found, expected, rtol=1e-9, atol=_TOLERANCE):
                return Activation(code, x, nodes)
    raise Declined


def gelu(editor: Editor, node: ir.Node) -> None:
    code, x, _ = activation_of(out := node.outputs[0])
    require(code in (GELU, GELU_TANH))
    editor.replace(out, *editor.ours("gelu", shape_of(out), x=x, approximate=code == GELU_TANH))


def _operator(value: ir.Value, depth: int) -> Any:
    node = value.producer()
    return node if depth and value.dtype in FLOATS and kind(node) in _OPERATORS else None


def _ancestors(value: ir.Value, depth: int) -> Iterator[ir.Value]:
    if node := _operator(value, depth):
        for each in filter(None, node.inputs):
            if scalar(each) is None:
                yield each
                yield from _ancestors(each, depth - 1)


def _evaluate(value: ir.Value, x: ir.Value, nodes: set[ir.Node], depth: int) -> Any:
    """NaN where it depends on more than `x`."""
    if value is x:
        return _POINTS
    if (node := _operator(value, depth)) is None:
        return math.nan if (number := scalar(value)) is None else number
    nodes.add(node)
    operands = (_evaluate(each, x, nodes, depth - 1) for each in inputs_of(node) if each)
    return _OPERATORS[kind(node)](*operands, **attributes_of(node))

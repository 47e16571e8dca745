"""The bodies of the nodes that `optimize` makes. Without PyTorch, no reference can be traced."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_bridge._format import DOMAIN
from ort_bridge.rewriting.editor import arguments_of, attributes_of, kind, shape_of
from ort_bridge.rewriting.patterns import activations
from torch_kernels_common import c_api

_WIDE = ir.DataType.FLOAT
_NARROW = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_SWAP = [0, 2, 1, 3]


class _Writer:
    """`op.Name(...)` adds a node. A value is its name, and a Python float is a float32."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given = given
        self.nodes: list[onnx.NodeProto] = []

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        return functools.partial(self._add, op_type)

    def _add(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def _constant(self, number: Any) -> str:
        array = np.asarray(number, np.float32 if isinstance(number, float) else None)
        return self._add("Constant", value=onnx.numpy_helper.from_array(array))


def body_of(node: ir.Node, opset: int) -> onnx.FunctionProto:
    """It computes in float32."""
    given = arguments_of(node)
    op, arguments = _Writer(given), attributes_of(node)
    for name in filter(given.__contains__, c_api.input_names(kind(node))):
        arguments[name] = op.Cast(name, to=_WIDE) if given[name].dtype in _NARROW else name
    results = _BODIES[kind(node)](op, **arguments)
    outputs = [op.Cast(x, to=y.dtype) for x, y in zip(np.ravel(results), node.outputs, strict=True)]
    signature = DOMAIN, node.op_type, c_api.input_names(kind(node)), outputs
    opsets = [onnx.helper.make_opsetid("", opset)]
    return onnx.helper.make_function(*signature, op.nodes, opsets, sorted(node.attributes))


def _activated(op: _Writer, x: str, activation: int) -> str:
    if activation == activations.GELU:
        return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)
    if activation == activations.GELU_TANH:
        cubic = op.Add(x, op.Mul(op.Mul(op.Mul(x, x), x), 0.044715))
        return op.Mul(x, op.Sigmoid(op.Mul(cubic, math.sqrt(8 / math.pi))))
    if activation in (activations.SILU, activations.QUICK_GELU):
        return op.Mul(x, op.Sigmoid(x if activation == activations.SILU else op.Mul(x, 1.702)))
    if activation == activations.SQUARED_RELU:
        return op.Pow(op.Relu(x), 2.0)
    return op.Relu(x) if activation else x


def _plus(op: _Writer, x: str, addend: str | None) -> str:
    return op.Add(x, addend) if addend else x


def _linear(
    op: _Writer, x: str, weight: str, bias: Any = None, residual: Any = None, activation: int = 0
) -> str:
    product = _plus(op, op.MatMul(x, op.Transpose(weight)), bias)
    return _plus(op, _activated(op, product, activation), residual)


def _mlp(op: _Writer, x: str, w1: str, w2: str, activation: int, **rest: Any) -> str:
    hidden = _linear(op, x, w1, rest.get("b1"), None, activation)
    return _linear(op, hidden, w2, rest.get("b2"), rest.get("residual"))


def _gated_mlp(op: _Writer, x: str, activation: int, **rest: Any) -> str:
    gate = _linear(op, x, rest["w_gate"], rest.get("b_gate"), None, activation)
    hidden = op.Mul(gate, _linear(op, x, rest["w_up"], rest.get("b_up")))
    return _linear(op, hidden, rest["w_down"], rest.get("b_down"), rest.get("residual"))


def _multi_linear(op: _Writer, x: str, **layers: Any) -> list[str]:
    indices = [name.removeprefix("weight") for name in layers if name.startswith("weight")]
    return [_linear(op, x, layers[f"weight{i}"], layers.get(f"bias{i}")) for i in indices]


def _quantized_linear(
    op: _Writer,
    x: str,
    weight: str,
    scale: str,
    group_size: int,
    zero_point: Any = None,
    **rest: Any,
) -> str:
    pairs = op.Unsqueeze(op.Cast(weight, to=_WIDE), [2])
    high = op.Floor(op.Div(pairs, 16.0))
    groups = op.Reshape(
        op.Concat(op.Sub(pairs, op.Mul(high, 16.0)), high, axis=2), [0, -1, group_size]
    )
    zero = op.Unsqueeze(op.Transpose(op.Cast(zero_point, to=_WIDE)), [2]) if zero_point else 8.0
    values = op.Mul(op.Sub(groups, zero), op.Unsqueeze(op.Transpose(scale), [2]))
    return _linear(op, x, op.Reshape(values, [0, -1]), **rest)


def _norm(
    op: _Writer,
    x: str,
    eps: float,
    dims: int,
    weight: Any = None,
    bias: Any = None,
    *,
    centres: bool,
) -> str:
    x = op.Sub(x, op.ReduceMean(x, [-1])) if centres else x
    if centres and weight:
        return op.LayerNormalization(x, *filter(None, (weight, bias)), epsilon=eps)
    # With a Pow, ONNX Runtime would fuse the casts in too, and then reject their types.
    out = op.Div(x, op.Sqrt(op.Add(op.ReduceMean(op.Mul(x, x), [-1]), eps)))
    return _plus(op, op.Mul(out, weight) if weight else out, bias)


def _add_norm(op: _Writer, x: str, residual: str, **options: Any) -> list[str]:
    total = op.Add(x, residual)
    return [_norm(op, total, **options), total]


def _linear_norm(op: _Writer, eps: float, centered: int, **given: Any) -> str:
    weight, bias = given.pop("norm_weight", None), given.pop("norm_bias", None)
    return _norm(op, _linear(op, **given), eps, 1, weight, bias, centres=bool(centered))


def _rotated(op: _Writer, x: str, cos: str, sin: str, size: int, interleaved: int) -> str:
    count = shape_of(op.given["cos"])[-1]
    features, part = np.arange(count), op.Slice(x, [0], [count], [3])
    partners = features ^ 1 if interleaved else (features + count // 2) % count
    signs = np.sign(features - partners).astype(np.float32)
    turned = op.Mul(op.Gather(part, partners, axis=3), signs)
    out = op.Add(op.Mul(part, cos), op.Mul(turned, sin))
    return op.Concat(out, op.Slice(x, [count], [size], [3]), axis=3) if count < size else out


def _rope(op: _Writer, q: str, k: str, cos: str, sin: str, interleaved: int) -> list[str]:
    return [_rotated(op, x, cos, sin, shape_of(op.given["q"])[3], interleaved) for x in (q, k)]


def _length(op: _Writer, x: str, axis: int = 2) -> str:
    return op.Squeeze(op.Shape(x, start=axis, end=axis + 1))


def _attention(op: _Writer, q: str, k: str, v: str, heads: int, key_heads: int, **rest: Any) -> str:
    if heads != key_heads:
        k, v = (op.Gather(x, np.arange(heads) // (heads // key_heads), axis=1) for x in (k, v))
    scores = op.MatMul(op.Mul(q, rest["scale"]), op.Transpose(k, perm=[0, 1, 3, 2]))
    if softcap := rest.get("softcap"):
        scores = op.Mul(op.Tanh(op.Div(scores, softcap)), softcap)
    rows, columns = (op.Range(0, _length(op, x), 1) for x in (q, k))
    if rest.get("lower_right"):
        rows = op.Add(rows, op.Sub(_length(op, k), _length(op, q)))
    bounds = [op.LessOrEqual(columns, op.Unsqueeze(rows, [1]))] if rest.get("is_causal") else []
    if lengths := rest.get("key_lengths"):
        ends = op.Unsqueeze(op.Cast(lengths, to=ir.DataType.INT64), [1, 2, 3])
        bounds.append(op.Less(columns, ends))
    bounds += rest.get("bounds", ())
    if (mask := rest.get("attn_mask")) and op.given["attn_mask"].dtype == ir.DataType.BOOL:
        bounds.append(mask)
    else:
        scores = _plus(op, scores, mask)
    for is_seen in bounds:
        scores = op.Where(is_seen, scores, -math.inf)
    is_blind = op.Equal(op.ReduceMax(scores, [3]), -math.inf)
    return op.Where(is_blind, 0.0, op.MatMul(op.Softmax(scores), v))


def _attention_by_heads(op: _Writer, enable_gqa: int, **rest: Any) -> str:
    heads, key_heads = (shape_of(op.given[name])[1] for name in "qk")
    return _attention(op, heads=heads, key_heads=key_heads, **rest)


def _multi_head_attention(op: _Writer, **given: Any) -> str:
    for name, count in ("q", "heads"), ("k", "key_heads"), ("v", "key_heads"):
        size = shape_of(op.given[name])[2] // given[count]
        given[name] = op.Transpose(op.Reshape(given[name], [0, 0, given[count], size]), perm=_SWAP)
    return op.Reshape(
        op.Transpose(_attention(op, **given), perm=_SWAP), [0, 0, given["heads"] * size]
    )


def _cached_attention(op: _Writer, qkv: str, spans: str, mask: str, **rest: Any) -> list[str]:
    """For spans of as many rows as there are tokens."""
    _, key_heads, _, size = shape_of(op.given["key_cache"])
    heads = shape_of(op.given["qkv"])[2] // size - 2 * key_heads
    every = op.Transpose(op.Reshape(qkv, [0, 0, -1, size]), perm=_SWAP)
    starts = np.cumsum([0, heads, key_heads, key_heads]).tolist()
    q, k, v = (op.Slice(every, [x], [y], [1]) for x, y in itertools.pairwise(starts))
    if "cos" in rest:
        cos, sin = (op.Unsqueeze(rest[name], [1]) for name in ("cos", "sin"))
        q, k = (_rotated(op, x, cos, sin, size, 0) for x in (q, k))
    first, end = (op.Reshape(op.Gather(spans, i, axis=1), [-1, 1, 1, 1]) for i in (0, 1))
    rows = op.Add(first, op.Unsqueeze(op.Range(0, _length(op, q), 1), [1]))
    past = _length(op, rest["key_cache"])
    capacity = op.Max(past, _length(op, mask, 1))
    growth = op.Mul(op.Sub(capacity, past), [0, 1])
    places = op.Expand(rows, op.Shape(k))
    keys, values = (
        op.ScatterElements(op.Pad(rest[name], growth, 0.0, [2]), places, new, axis=2)
        for name, new in (("key_cache", k), ("value_cache", v))
    )
    columns = op.Range(0, capacity, 1)
    bounds = [op.LessOrEqual(columns, rows)]
    if window := rest["window"]:
        bounds.append(op.Greater(columns, op.Sub(rows, window)))
    filled = op.Where(op.Less(op.Unsqueeze(columns, [1]), end), values, 0.0)
    options = {"scale": rest.get("scale", size**-0.5), "softcap": rest.get("softcap")}
    out = _attention(op, q, keys, filled, heads, key_heads, bounds=bounds, **options)
    return [keys, values, op.Reshape(op.Transpose(out, perm=_SWAP), [0, 0, heads * size])]


def _conv2d(op: _Writer, x: str, weight: str, groups: int, **rest: Any) -> str:
    strides, pads, dilations = (
        [rest.get(f"{name}_{side}", 1) for side in "hw"]
        for name in ("stride", "padding", "dilation")
    )
    inputs = filter(None, (x, weight, rest.get("bias")))
    out = op.Conv(*inputs, strides=strides, pads=pads * 2, dilations=dilations, group=groups)
    early, late = (None, rest.get("residual"))[:: -1 if rest.get("residual_first") else 1]
    return _plus(op, _activated(op, _plus(op, out, early), rest.get("activation", 0)), late)


def _conv2d_nhwc(op: _Writer, **given: Any) -> str:
    for name in filter(given.__contains__, ("x", "weight", "residual")):
        given[name] = op.Transpose(given[name], perm=[0, 3, 1, 2])
    return op.Transpose(_conv2d(op, **given), perm=[0, 2, 3, 1])


_BODIES: dict[str, Callable[..., Any]] = {
    "add_layer_norm": functools.partial(_add_norm, centres=True),
    "add_rms_norm": functools.partial(_add_norm, centres=False),
    "attention": _attention_by_heads,
    "cached_attention": _cached_attention,
    "conv2d": _conv2d,
    "conv2d_nhwc": _conv2d_nhwc,
    "gated_mlp": _gated_mlp,
    "gelu": lambda op, x, approximate: _activated(op, x, activations.GELU + approximate),
    "layer_norm": functools.partial(_norm, centres=True),
    "linear": _linear,
    "linear_norm": _linear_norm,
    "mlp": _mlp,
    "multi_head_attention": _multi_head_attention,
    **{f"multi_linear_{count}": _multi_linear for count in (2, 3, 4)},
    "quantized_linear": _quantized_linear,
    "rms_norm": functools.partial(_norm, centres=False),
    "rope": _rope,
}

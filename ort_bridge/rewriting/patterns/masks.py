"""Masks before they are spread over the queries. Attention scans each entry that it is given.

Values would not tell: at a short length, a sliding window looks like no mask at all.
"""

import math
from typing import Any

import onnx_ir as ir

from ort_bridge.rewriting.editor import (
    Editor,
    attributes_of,
    broadcast,
    inputs_of,
    is_constant,
    kind,
    made_by,
    scalar,
    shape_of,
    values_of,
)
from ort_bridge.rewriting.patterns.views import RESHAPES

_POINTWISE = "Add", "And", "Cast", "Equal", "Mul", "Not", "Or", "Sub", "Where"


def smallest_form(editor: Editor, mask: ir.Value) -> ir.Value:
    """One that broadcasts to the same values, or hides the same keys."""
    mask = _unexpanded(editor, mask, {})
    if choice := made_by(mask, "Where"):
        is_seen, *numbers = inputs_of(choice)
        if list(map(scalar, numbers)) == [0, -math.inf]:
            return is_seen  # type: ignore[no-any-return]
    return mask


def _unexpanded(editor: Editor, value: ir.Value, known: dict[ir.Value, ir.Value]) -> ir.Value:
    node = made_by(value, "Expand", *_POINTWISE)
    if node is None or value in known:
        return known.get(value, value)
    inputs = inputs_of(node)
    if kind(node) in ("And", "Expand"):
        inputs = inputs[:1] if kind(node) == "Expand" else sorted(inputs, key=_is_all_true)
        if _is_all_true(inputs[-1]) or kind(node) == "Expand":
            return _unexpanded(editor, inputs[0], known)
    parts = [_unexpanded(editor, each, known) for each in inputs]
    known[value] = value
    if parts != inputs:
        like = {"shape": broadcast(*map(shape_of, parts)), "dtype": value.dtype}
        known[value] = editor.op(node.op_type, *parts, **like, **attributes_of(node))
    return known[value]


def _is_all_true(value: Any) -> bool:
    """transformers compares the queries' positions with 0 to get a mask of their number."""
    node = value.producer()
    if kind(node) == "GreaterOrEqual":
        return _is_never_negative(node.inputs[0]) and scalar(node.inputs[1]) == 0
    if kind(node) == "And":
        return all(map(_is_all_true, node.inputs))
    return is_constant(value) and bool(values_of(value).all())


def _is_never_negative(value: Any) -> bool:
    node = value.producer()
    if kind(node) in (*RESHAPES, "Slice"):
        return _is_never_negative(node.inputs[0])
    if kind(node) in ("Add", "Range"):
        return all(map(_is_never_negative, (node.inputs[0], node.inputs[-1])))
    return is_constant(value) and bool((values_of(value) >= 0).all())

"""Turns the calls in one of Dynamo's graphs into the ATen operators that torch.export would show.

Tracing the graph again would do that too, but at the cost of seconds, and it would trace through
custom autograd functions and lose their backward. So each call is asked, on its own, what it hands
to the dispatcher. One that is not a plain operator stays as it is.
"""

import operator
import types
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from torch_kernels._torch_compat import (
    OpOverload,
    OpOverloadPacket,
    TorchDispatchMode,
    below_autograd,
    tree_leaves,
    without_autocast,
)
from torch_kernels.rewrite.graph._effects import bodies_of
from torch_kernels.rewrite.graph._nodes import aten, is_tensor, value

_CASTS = ("bfloat16", "bool", "double", "float", "half", "int", "long", "type")
# They change the tensor's Python object, behind the dispatcher's back.
_NOT_OPERATORS = ("requires_grad_", "detach_", "tensor", "as_tensor")
_TORCH_MODULES = ("torch", "torch._C._nn", "torch.functional", "torch.nn.functional")
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _NotPlain(Exception):
    """The call does more than hand its own arguments to the dispatcher."""


class _Recorder(TorchDispatchMode):
    """Notes the operators of a call. Given the call's result, it expects one and runs nothing."""

    def __init__(self, result: Any = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.result = result
        self.calls: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if op is aten.detach.default and args[0] is self.result and not args[0].requires_grad:
            return self.result  # A factory does that to a tensor that has other references.
        if self.result is not None and (self.calls or not _could_return(op, self.result)):
            raise _NotPlain
        result = op(*args, **kwargs) if self.result is None else self.result
        self.calls.append((op, args, kwargs, result))
        return result


def to_aten(module: fx.GraphModule) -> None:
    """In place, subgraphs included."""
    for node in list(module.graph.nodes):
        for body in bodies_of(node):
            to_aten(body)
        if _is_torch_call(node):
            _translate(node)
    module.recompile()


def _could_return(op: OpOverload, result: Any) -> bool:
    returned = [str(each.type) for each in op._schema.returns]
    if isinstance(result, Tensor):
        return returned == ["Tensor"]
    return returned in (["List[Tensor]"], ["Tensor"] * len(result))


def _is_torch_call(node: Node) -> bool:
    result, target = value(node), node.target
    results = result if isinstance(result, (tuple, list)) else [result]
    if not results or not all(isinstance(each, Tensor) for each in results):
        return False
    if any(value(each) is None for each in node.all_input_nodes) or "requires_grad" in node.kwargs:
        return False
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    if name in _NOT_OPERATORS or node.meta.get("unbacked_bindings"):
        return False
    if node.op == "call_method":
        return is_tensor(node.args[0]) and (name in _CASTS or hasattr(aten, name))
    if node.op != "call_function":
        return False
    if target is getattr:
        return node.args[1] in ("T", "mT")
    if target is operator.getitem:
        return is_tensor(node.args[0])
    is_function = isinstance(target, (types.FunctionType, types.BuiltinFunctionType))
    return isinstance(target, OpOverloadPacket) or (
        is_function and target.__module__ in ("_operator", *_TORCH_MODULES)
    )


def _translate(node: Node) -> None:
    if node.target == "contiguous":  # It reaches the dispatcher only if it has to copy.
        node.op, node.target = "call_function", aten.contiguous.default
        return
    calls = _record(node)
    if not calls:
        return

    known: dict[Any, Any] = {}
    for each in node.all_input_nodes:
        known[_identity(value(each))] = each
        if isinstance(value(each), torch.Size):
            known.update({_identity(size): (each, dim) for dim, size in enumerate(value(each))})
    made = {_identity(result) for *_, result in calls[:-1]}
    needed = tree_leaves([(args, kwargs) for _, args, kwargs, _ in calls])
    if any(_is_traced(arg) and _identity(arg) not in known.keys() | made for arg in needed):
        return

    def add(op: Any, args: Any, kwargs: Any, result: Any) -> Node:
        with node.graph.inserting_before(node):
            added = node.graph.call_function(op, args, kwargs)
        added.meta = node.meta | {"example_value": result}
        known[_identity(result)] = added
        return added

    def to_node(arg: Any) -> Any:
        found = known[_identity(arg)] if _is_traced(arg) else arg
        return add(operator.getitem, found, {}, arg) if isinstance(found, tuple) else found

    for op, args, kwargs, result in calls[:-1]:
        add(op, map_aggregate(args, to_node), map_aggregate(kwargs, to_node), result)
    op, args, kwargs, _ = calls[-1]
    node.op, node.target = "call_function", op
    node.args, node.kwargs = map_aggregate(args, to_node), map_aggregate(kwargs, to_node)


def _record(node: Node) -> list[tuple[Any, Any, Any, Any]]:
    """Empty unless the last operator's result is the call's."""
    args, kwargs = map_arg((node.args, node.kwargs), value)
    function: Any = node.target
    if node.op == "call_method":
        function, args = getattr(args[0], function), args[1:]
    # Indexing takes several steps, all of them cheap.
    is_indexing = function is operator.getitem
    if is_indexing and not _is_plain_index(args[1]):
        return []
    recorder = _Recorder(None if is_indexing else value(node))
    try:
        # Below autograd and autocast, the dispatcher shows composite operators whole.
        with below_autograd(), without_autocast(), recorder:
            result = function(*args, **kwargs)
    except _NotPlain:
        return []
    last = tree_leaves(recorder.calls[-1][-1]) if recorder.calls else []
    return recorder.calls if list(map(id, tree_leaves(result))) == list(map(id, last)) else []


def _is_plain_index(index: Any) -> bool:
    """Not one that is made into a tensor, such as a list, or one whose values are read."""

    def is_plain(item: Any) -> bool:
        if isinstance(item, slice):
            return not any(isinstance(end, Tensor) for end in (item.start, item.stop, item.step))
        if isinstance(item, Tensor):
            return item.dim() > 0 and item.element_size() > 1
        return item is None or item is ... or type(item) in (int, torch.SymInt)

    return all(map(is_plain, index if isinstance(index, tuple) else (index,)))


def _is_traced(arg: Any) -> bool:
    return isinstance(arg, (Tensor, *_SYMBOLS))


def _identity(arg: Any) -> Any:
    return str(arg) if isinstance(arg, _SYMBOLS) else id(arg)

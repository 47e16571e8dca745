"""Carries what Relax's types do not say, from a traced program to a compiled model's signature."""

import json
from collections.abc import Mapping
from typing import Any

import torch
import tvm
from torch import fx
from torch.export import ExportedProgram
from tvm import relax

from torch_kernels._torch_compat import tree_leaves
from tvm_bridge.runtime._signature import TENSOR, Input, Signature, Structure

aten = torch.ops.aten

# An attribute of `main`, with all of its `Signature` but the inputs as JSON.
INTERFACE = "torch_kernels.interface"

# torch.export assumes that a dynamic size is at least this, in graphs that also hold for 1.
_TRACED_MINIMUM = 2
_SKIPPING_EMPTY = {aten.cat.default, aten.clone.default, aten.sym_size.int}


def describe_interface(program: ExportedProgram, written: list[int]) -> str:
    ranges = {
        str(symbol): (
            int(
                bounds.lower
                if bounds.lower > _TRACED_MINIMUM
                else not _may_be_zero(symbol, program)
            ),
            int(bounds.upper) if bounds.upper.is_Integer else None,
        )
        for symbol, bounds in program.range_constraints.items()
    }
    leaves: Any = program.graph.output_node().args[0]
    outputs = _structure_of_value(program.call_spec.out_spec.unflatten(leaves[len(written) :]))
    return json.dumps({"ranges": ranges, "outputs": outputs, "written": written})


def _may_be_zero(symbol: Any, program: ExportedProgram) -> bool:
    """As the length of a cache may. A kernel can skip an empty part, but not run over nothing."""

    def is_emptied(node: fx.Node) -> bool:
        tensors = (x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
        sizes: list[Any] = [x for each in tensors for x in each.shape if not isinstance(x, int)]
        return any(size.node.expr.subs(symbol, 0).is_positive is not True for size in sizes)

    def is_input(node: Any) -> bool:
        """Also where it is joined to nothing but empty vectors."""
        if node.target not in (aten.cat.default, aten.clone.default):
            return bool(node.op == "placeholder")
        parts = [x for x in tree_leaves(node.args[0]) if x.meta["val"].shape != (0,)]
        return len(parts) == 1 and is_input(parts[0])

    emptied = list(filter(is_emptied, program.graph.nodes))
    readers = {user.target for node in emptied for user in node.users}
    return all(map(is_input, emptied)) and readers <= _SKIPPING_EMPTY


def signature_of(function: relax.Function) -> Signature:
    """The signature of a function whose weights are bound, from any frontend."""
    inputs = list(map(_input, function.params))
    if INTERFACE in function.attrs:
        return Signature(inputs, **json.loads(str(function.attrs[INTERFACE])))
    return Signature(inputs, {}, _structure_of_type(function.ret_ty))


def _input(parameter: relax.Var) -> Input:
    kind = parameter.ty
    if not isinstance(kind, relax.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
        raise TypeError(f"{parameter.name} is {kind}, but must be a tensor with a shape")
    shape = [int(s) if isinstance(s, tvm.tirx.IntImm) else _size_name(s) for s in kind.shape.values]
    return Input(str(parameter.name), str(kind.dtype.dtype), shape)


def _size_name(size: Any) -> str:
    return str(size.name if tvm.ir.is_prim_var(size) else size)


def _structure_of_value(value: Any) -> Structure:
    if isinstance(value, fx.Node):
        if not isinstance(value.meta["val"], torch.Tensor):
            raise NotImplementedError("the model returns a dynamic number; return it as a tensor")
        return TENSOR
    if value is None or isinstance(value, bool | int | float | str):
        return {"constant": value}
    if isinstance(value, Mapping):
        return {"dict": [[key, _structure_of_value(child)] for key, child in value.items()]}
    if isinstance(value, list):
        return {"list": list(map(_structure_of_value, value))}
    # A named tuple, or any other class that is registered as a pytree.
    children = tree_leaves(value, is_leaf=lambda child: child is not value)
    return {"tuple": list(map(_structure_of_value, children))}


def _structure_of_type(kind: Any) -> Structure:
    if isinstance(kind, relax.TupleType):
        return {"tuple": list(map(_structure_of_type, kind.fields))}
    return TENSOR

"""Emits Relax for traced values, with PyTorch's dtypes and sizes.

Half-precision arithmetic is done in float32, also where TVM's own converters emit it.
"""

import operator
from typing import Any

import torch
import tvm
from torch import Tensor, fx
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from tvm_bridge.importing._float8 import FLOAT8, from_float8, to_float8

aten = torch.ops.aten

_HALF_DTYPES = ("float16", "bfloat16")

# What computes, but is not tagged as pointwise.
_ACCUMULATING = {
    aten._adaptive_avg_pool2d,
    aten._adaptive_avg_pool3d,
    aten._log_softmax,
    aten._softmax,
    aten.avg_pool2d,
    aten.avg_pool3d,
    aten.cumprod,
    aten.cumsum,
    aten.gelu,
    aten.linalg_vector_norm,
    aten.mean,
    aten.native_group_norm,
    aten.prod,
    aten.sum,
    aten.upsample_bilinear2d,
    aten.var,
}

_SIZE_OPERATORS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": tvm.tirx.max,
    "Min": tvm.tirx.min,
}


class Emitter:
    def __init__(self) -> None:
        self.builder = relax.BlockBuilder()
        self.importer = ExportedProgramImporter()
        self.importer.block_builder = self.builder
        self.values: dict[fx.Node, Any] = self.importer.env
        self.symbols: dict[str, Any] = {}

    def convert_with_tvm(self, node: fx.Node) -> Any:
        originals = {operand: self.values[operand] for operand in node.all_input_nodes}
        if _computes(node):
            for operand, value in originals.items():
                self.values[operand] = self.widen(value, operand, node)
        target: Any = node.target
        result = self.importer.convert_map[target.__name__](node)
        self.values.update(originals)
        return result

    def widen(self, value: Any, operand: fx.Node, node: fx.Node) -> Any:
        """An operand of `node`, in the dtype that PyTorch computes in."""
        traced, result = operand.meta.get("val"), node.meta.get("val")
        if isinstance(traced, torch.SymInt) and torch.Tag.pointwise in _tags(node):
            traced, value = torch.empty((), dtype=torch.int64), self.scalar(value)
        is_condition = packet(node) is aten.where and operand is node.args[0]
        if not isinstance(traced, Tensor) or is_condition:
            return value
        dtype = traced.dtype
        if isinstance(result, Tensor) and result.dtype != torch.bool:
            dtype = torch.promote_types(dtype, result.dtype)
        elif any(isinstance(argument, float) for argument in node.args):
            if dtype.is_floating_point:
                return value  # A comparison rounds its scalar to the tensor's dtype.
            dtype = torch.float32
        return self.cast(value, accumulator(dtype_name(dtype)))

    def first_argument(self, node: fx.Node) -> Any:
        return self.importer.retrieve_args(node)[0]

    def scalar(self, size: Any) -> Any:
        if isinstance(size, int):
            return relax.const(size, "int64")
        alone = self.emit(relax.op.arange(size, size + 1, dtype="int64"))
        return self.emit(relax.op.reshape(alone, []))

    def scale(self, value: Any, factor: Any) -> Any:
        if factor == 1:
            return value
        return self.emit(relax.op.multiply(value, relax.const(factor, dtype_of(value))))

    def cast(self, value: Any, dtype: str) -> Any:
        if dtype_of(value) == dtype:
            return value
        if dtype_of(value) == FLOAT8:
            return self.cast(from_float8(self.builder, value), dtype)
        if dtype == FLOAT8:
            return to_float8(self.builder, self.cast(value, "float32"))
        return self.emit(relax.op.astype(value, dtype))

    def emit(self, expression: Any) -> Any:
        return self.builder.emit(expression)

    def type_of(self, traced: Tensor) -> Any:
        return relax.TensorType(list(map(self.size, traced.shape)), dtype_name(traced.dtype))

    def size(self, size: int | torch.SymInt) -> Any:
        return self.expression(size.node.expr) if isinstance(size, torch.SymInt) else size

    def expression(self, formula: Any) -> Any:
        """A SymPy formula of sizes, in TVM's terms."""
        if formula.is_Integer:
            return int(formula)
        if formula.is_Symbol:
            return self.symbols.setdefault(formula.name, tvm.tirx.Var(formula.name, "int64"))
        first, *rest = map(self.expression, formula.args)
        if formula.is_Pow:
            combine, rest = operator.mul, [first] * (rest[0] - 1)
        else:
            combine = _SIZE_OPERATORS[type(formula).__name__]
        for operand in rest:
            first = combine(first, operand)
        return first


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def accumulator(dtype: str) -> str:
    return "float32" if dtype in _HALF_DTYPES else dtype


def dtype_of(value: Any) -> str:
    return str(value.ty.dtype.dtype)


def is_empty(tensor: Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in tensor.shape)


def packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _tags(node: fx.Node) -> Any:
    return getattr(node.target, "tags", ())


def _computes(node: fx.Node) -> bool:
    return torch.Tag.pointwise in _tags(node) or packet(node) in _ACCUMULATING

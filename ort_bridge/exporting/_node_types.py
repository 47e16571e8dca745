"""The type of node that each op becomes, read off its schema."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ort_bridge.rewriting.editor import node_type
from torch_kernels.ops._core._registration import ROWS
from torch_kernels.ops._core._row import JitRow, NativeRow, Row

ONNX_DTYPES = {
    torch.float8_e4m3fn: ir.DataType.FLOAT8E4M3FN,
    torch.float16: ir.DataType.FLOAT16,
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.float32: ir.DataType.FLOAT,
    torch.float64: ir.DataType.DOUBLE,
    torch.bool: ir.DataType.BOOL,
    torch.int8: ir.DataType.INT8,
    torch.uint8: ir.DataType.UINT8,
    torch.int32: ir.DataType.INT32,
    torch.int64: ir.DataType.INT64,
}
TORCH_DTYPES = {onnx_dtype: dtype for dtype, onnx_dtype in ONNX_DTYPES.items()}

_KINDS: dict[str, type] = {
    "Tensor": torch.Tensor,
    "float": float,
    "int": int,
    "bool": bool,
    "ScalarType": torch.dtype,
}


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    kind: type
    is_optional: bool
    default: Any


@dataclasses.dataclass(frozen=True)
class NodeType:
    """An op as a file knows it: its tensors are inputs, and its other parameters attributes."""

    op_name: str
    parameters: tuple[Parameter, ...]
    output_count: int
    reference: Callable[..., Any]
    is_in_core: bool

    @property
    def op_type(self) -> str:
        return node_type(self.op_name)

    @property
    def inputs(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.kind is torch.Tensor]

    @property
    def attributes(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.kind is not torch.Tensor]

    @property
    def may_be_stored(self) -> bool:
        """Private ops may change, and those that exist only in Python have nothing to run on."""
        return self.is_in_core and not self.op_name.startswith("_")

    def run(self, *args: Any) -> list[torch.Tensor]:
        outputs = self.reference(*args)
        return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


def parameters_of(schema: torch.FunctionSchema) -> tuple[Parameter, ...]:
    def describe(argument: Any) -> Parameter:
        is_optional = isinstance(argument.real_type, torch.OptionalType)
        kind = argument.real_type.getElementType() if is_optional else argument.real_type
        return Parameter(argument.name, _KINDS[str(kind)], is_optional, argument.default_value)

    return tuple(map(describe, schema.arguments))


@functools.cache
def node_type_of(row: Row) -> NodeType:
    if isinstance(row, JitRow) and row.native_twin is not None:
        return node_type_of(row.native_twin)
    schema = row.op._schema
    name = schema.name.rpartition("::")[2]
    is_in_core = isinstance(row, NativeRow)
    return NodeType(name, parameters_of(schema), len(schema.returns), row.portable, is_in_core)


def node_arguments(row: Row, args: Sequence[Any]) -> Sequence[Any]:
    """All the arguments of a call of `row`, in the order of its node type's parameters."""
    return row.twin_arguments(*args) if isinstance(row, JitRow) else args


def node_types() -> dict[str, NodeType]:
    return {node_type.op_type: node_type for node_type in map(node_type_of, ROWS.values())}

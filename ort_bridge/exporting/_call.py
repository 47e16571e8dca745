"""What a node asks of its op. Nodes with equal calls share a body."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ort_bridge.exporting._node_types import TORCH_DTYPES, NodeType, Parameter


@dataclasses.dataclass(frozen=True)
class Symbol:
    """A size that is known only at run time, numbered by its first appearance in the call."""

    index: int


@dataclasses.dataclass(frozen=True)
class Operand:
    """A contiguous tensor."""

    dtype: torch.dtype
    shape: tuple[int | Symbol, ...]

    def example(self, sizes: Sequence[int]) -> torch.Tensor:
        shape = [sizes[size.index] if isinstance(size, Symbol) else size for size in self.shape]
        return torch.empty(shape, dtype=self.dtype, device="meta")


@dataclasses.dataclass(frozen=True)
class Call:
    node_type: NodeType
    arguments: tuple[Any, ...]  # One per parameter, with an Operand for each tensor.
    symbol_count: int

    @property
    def operands(self) -> dict[str, Operand]:
        """The tensors that are present, by their parameters' names."""
        pairs = zip(self.node_type.parameters, self.arguments, strict=True)
        return {parameter.name: value for parameter, value in pairs if isinstance(value, Operand)}

    def examples(self, sizes: Sequence[int]) -> list[torch.Tensor]:
        """The operands as meta tensors, given a size for each symbol."""
        return [operand.example(sizes) for operand in self.operands.values()]

    def bind(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """The arguments, with `tensors` in place of the operands."""
        remaining = iter(tensors)
        return [next(remaining) if isinstance(arg, Operand) else arg for arg in self.arguments]


def has_typed_inputs(node: ir.Node) -> bool:
    inputs = [value for value in node.inputs if value is not None]
    return all(value.dtype is not None and value.shape is not None for value in inputs)


def read_call(node: ir.Node, node_type: NodeType) -> Call:
    """The call of a node that has typed inputs."""
    symbols: dict[Hashable, Symbol] = {}

    def read_size(size: int | ir.SymbolicDim) -> int | Symbol:
        if isinstance(size, int):
            return size
        # A size without a name is not known to equal any other.
        return symbols.setdefault(size.value or object(), Symbol(len(symbols)))

    def read_input(value: ir.Value | None) -> Operand | None:
        if value is None:
            return None
        assert value.dtype is not None
        assert value.shape is not None
        return Operand(TORCH_DTYPES[value.dtype], tuple(map(read_size, value.shape)))

    def read_attribute(parameter: Parameter) -> Any:
        if parameter.name not in node.attributes:
            return parameter.default
        value = node.attributes[parameter.name].value
        return TORCH_DTYPES[value] if parameter.kind is torch.dtype else parameter.kind(value)

    inputs = itertools.chain(node.inputs, itertools.repeat(None))
    arguments = tuple(
        read_input(next(inputs)) if parameter.kind is torch.Tensor else read_attribute(parameter)
        for parameter in node_type.parameters
    )
    return Call(node_type, arguments, len(symbols))

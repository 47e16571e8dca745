"""Layers whose weights are stored in 4 or 8 bits."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_kernels._torch_compat import tree_map_only
from torch_kernels.nn._linear import Linear, is_for_gradients
from torch_kernels.ops.activation import activation_code
from torch_kernels.ops.fp8.linear import fp8_linear
from torch_kernels.ops.gemv.dequantize import GROUP_SIZE, dequantize
from torch_kernels.ops.gemv.quantized import MOST_UNPACKED_ROWS, quantized_linear

_IS_READ_ONLY = "a quantised weight cannot be changed. Merge adapters into the original model"


class QuantizedWeight(nn.Module):
    """The arguments of `dequantize`, frozen. It takes a weight's place, and tied layers share it.

    Attributes:
        input_order: If given, stored column i multiplies input `input_order[i]`.
    """

    def __init__(
        self,
        values: Tensor,
        scale: Tensor,
        zero_point: Tensor | None = None,
        group_size: int = GROUP_SIZE,
        input_order: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.group_size = group_size
        # First, because libraries take a model's dtype from its first floating parameter.
        self.scale = _frozen(scale)
        self.values = _frozen(values)
        self.zero_point = None if zero_point is None else _frozen(zero_point)
        self.input_order = None if input_order is None else _frozen(input_order)

    @property
    def shape(self) -> torch.Size:
        *outer, stored = self.values.shape
        return torch.Size([*outer, 2 * stored if self.values.dtype == torch.uint8 else stored])

    @property
    def dtype(self) -> torch.dtype:
        return self.scale.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def data(self) -> NoReturn:
        raise TypeError(_IS_READ_ONLY)

    def linear(self, x: Tensor, **options: Any) -> Tensor:
        """Takes the options of `quantized_linear`."""
        if self.input_order is not None:
            x = x.index_select(-1, self.input_order)
        stored = self.values, self.scale, self.zero_point
        return quantized_linear(x, *stored, group_size=self.group_size, **options)

    def dequantize(self, dtype: torch.dtype | None = None, rows: Tensor | None = None) -> Tensor:
        """The whole weight, or those rows of one that has a scale for each."""
        values, scale = self.values.detach(), self.scale.detach()
        zero_point: Tensor | None = self.zero_point
        if rows is not None:
            values, scale = values.index_select(0, rows), scale.index_select(1, rows)
            zero_point = None if zero_point is None else zero_point.index_select(1, rows)
        plain = dequantize(values, scale, zero_point, group_size=self.group_size).to(dtype=dtype)
        if self.input_order is None:
            return plain
        return plain.index_select(-1, self.input_order.argsort())

    def extra_repr(self) -> str:
        form = "int4" if self.values.dtype == torch.uint8 else str(self.values.dtype)[6:]
        return f"{form}, {tuple(self.shape)}, scales {tuple(self.scale.shape)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to(dtype)` casts every floating tensor. For FP8 the way back loses nothing."""
        return super()._apply(  # type: ignore[no-untyped-call]
            lambda x: fn(x).to(x.dtype) if x.element_size() == 1 else fn(x), recurse
        )

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For code that reads a layer's weight and does not call the layer."""
        kwargs = kwargs or {}
        is_in_place = function.__name__.endswith("_") and not function.__name__.endswith("__")
        if is_in_place or isinstance(kwargs.get("out"), cls):
            raise TypeError(_IS_READ_ONLY)
        operands = (x for x in args if isinstance(x, Tensor) and x.is_floating_point())
        dtype = next((x.dtype for x in operands), None)
        args, kwargs = tree_map_only(cls, lambda weight: weight.dequantize(dtype), (args, kwargs))
        return function(*args, **kwargs)


def _frozen(tensor: Tensor) -> nn.Parameter:
    # Not a buffer, which DDP would broadcast in every step.
    return nn.Parameter(tensor.contiguous(), requires_grad=False)


class QuantizedLinear(Linear):
    """What `quantize_weights` and `load_quantized` make of a linear layer."""

    weight: QuantizedWeight  # type: ignore[assignment]
    activation = None

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if (
            self.precision == "fp8"
            and statically_known_true(input.numel() > MOST_UNPACKED_ROWS * self.in_features)
            and not is_for_gradients(input, self.weight.scale, self.bias, residual)
        ):
            code = activation_code("Linear", self.activation)
            return fp8_linear(input, self.weight.dequantize(), self.bias, residual, code)
        options = {"bias": self.bias, "activation": self.activation, "residual": residual}
        return self.weight.linear(input, **options)


class QuantizedEmbedding(nn.Embedding):
    """The same for an embedding."""

    weight: QuantizedWeight  # type: ignore[assignment]

    def forward(self, input: Tensor) -> Tensor:
        rows = self.weight.dequantize(rows=input.flatten())
        return rows.view(*input.shape, self.embedding_dim)

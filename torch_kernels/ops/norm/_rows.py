"""The references, derivatives and transforms of the four norms, written once for all of them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import (
    DispatchKey,
    DispatchKeySet,
    dispatch_has_kernel_for_dispatch_key,
    excluding_keys,
)
from torch_kernels.ops._core._autograd import Derivative, Gradients
from torch_kernels.ops._core._batching import batch_first, broadcastable, sample_rank
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import DEVICE_TYPES, NativeRow
from torch_kernels.ops._core._sharding import broadcast_labels, row_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.norm._backward import compute_dtype, norm_backward

_HALF_DTYPES = (torch.float16, torch.bfloat16)

_library = torch.library.Library("Kernels", "FRAGMENT")


class _Call(NamedTuple):
    """The arguments of any of the norms. Their schemas lack `residual`, `bias`, both or neither."""

    x: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    dims: int = 1
    eps: float = 1e-5
    weight_offset: float = 0.0

    def total(self) -> Tensor:
        """What is normalised."""
        if self.residual is None:
            return self.x
        return (self.x + self.residual.expand_as(self.x)).contiguous()


def _normalize(x: Tensor, call: _Call, centered: bool) -> Tensor:
    dtype, weight, bias = x.dtype, call.weight, call.bias
    # PyTorch takes mixed dtypes on some devices only.
    if call.weight_offset != 0 or any(p is not None and p.dtype != dtype for p in (weight, bias)):
        wide = compute_dtype(x, weight, bias)
        x = x.to(wide)
        weight = None if weight is None else weight.to(wide) + call.weight_offset
        bias = None if bias is None else bias.to(wide)
    shape = x.shape[-call.dims :]
    if centered:
        return F.layer_norm(x, shape, weight, bias, call.eps).to(dtype).contiguous()
    return F.rms_norm(x, list(shape), weight, call.eps).to(dtype).contiguous()


def _to_float32(tensor: Tensor | None) -> Tensor | None:
    """As autocast widens an argument."""
    return tensor.float() if tensor is not None and tensor.dtype in _HALF_DTYPES else tensor


def _is_half_on_cpu(x: Tensor, *rest: Any) -> bool:
    # There PyTorch's backward rounds intermediates, and would disagree with a compiled graph.
    return x.is_cpu and x.dtype in _HALF_DTYPES


class Norm:
    """Registers one of the ops. An `add_` form is given the plain one."""

    def __init__(self, name: str, *, centered: bool, plain: "Norm | None" = None) -> None:
        self._name, self._centered = name, centered
        self._adds = plain is not None
        self._plain: Norm = plain or self
        self._row = NativeRow(name, self._reference)
        self.op = self._row.op
        derivative = Derivative(self._forward, self._backward, _is_half_on_cpu)
        register(self._row, derivative=derivative, vmap=self._vmap)
        for device_type in DEVICE_TYPES:
            self._register_autocast(f"Autocast{device_type.upper()}")

    def _spread(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Values in the order of the schema, with None where it lacks a field of `_Call`."""
        values = tuple(values) if self._adds else (values[0], None, *values[1:])
        return values if self._centered else (*values[:3], None, *values[3:])

    def _gather(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """The inverse of `_spread`."""
        x, residual, weight, bias, *rest = values
        return x, *[residual] * self._adds, weight, *[bias] * self._centered, *rest

    def _reference(self, *args: Any) -> Any:
        call = _Call(*self._spread(args))
        total = call.total()
        out = _normalize(total, call, self._centered)
        return (out, total) if self._adds else out

    def _forward(self, ctx: Any, keyset: DispatchKeySet, *args: Any) -> Any:
        x, _, weight, bias, dims, eps, weight_offset = _Call(*self._spread(args))
        outputs = self._row.redispatch(keyset, *args)
        ctx.save_for_backward(outputs[1] if self._adds else x, weight)
        ctx.options = dims, eps, weight_offset, self._centered
        ctx.dtypes = x.dtype, None if bias is None else bias.dtype
        ctx.set_materialize_grads(False)
        return outputs

    def _backward(
        self, ctx: Any, needs: Sequence[bool], grad: Tensor | None, grad_sum: Tensor | None = None
    ) -> Gradients:
        needs_x, needs_residual, needs_weight, needs_bias = self._spread(needs)[:4]
        if grad is None:
            terms = [grad_sum if need else None for need in (needs_x, needs_residual)]
            return self._gather((*terms, None, None))

        total, weight = ctx.saved_tensors
        x_dtype, bias_dtype = ctx.dtypes
        # Beside a wider residual, x gets a rounded copy from the same kernel.
        wants_copy = needs_x and x_dtype != total.dtype
        wants_total = bool(needs_residual or (needs_x and not wants_copy))
        grad_total, grad_copy, grad_weight, grad_bias = norm_backward.op(
            grad,
            total,
            weight,
            grad_sum if needs_x or needs_residual else None,
            *ctx.options,
            wants_total,
            x_dtype if wants_copy else None,
            needs_weight,
            bias_dtype if needs_bias else None,
        )
        return self._gather(
            (
                (grad_copy if wants_copy else grad_total) if needs_x else None,
                grad_total if needs_residual else None,
                grad_weight if needs_weight else None,
                grad_bias if needs_bias else None,
            )
        )

    def _vmap(self, info: Any, mapped: Sequence[int | None], *args: Any) -> tuple[Any, int]:
        call = _Call(*self._spread(args))
        x_dim, residual_dim, weight_dim, bias_dim = (*self._spread(mapped), None, None)[:4]
        rank = sample_rank(call.x, x_dim)
        if not 1 <= call.dims <= rank:
            raise RuntimeError(
                f"{self._name}: dims is {call.dims}, but needs 1 to {rank}, the rank of x"
            )
        call = call._replace(x=batch_first(call.x, x_dim, info.batch_size))
        if call.residual is not None:
            call = call._replace(residual=broadcastable(call.residual, residual_dim, rank))
        if weight_dim is None and bias_dim is None:
            return self._run(call), 0

        # The op takes one weight and one bias, so batches of them are applied after it.
        total = call.total()

        def parameter(name: str, tensor: Tensor, dim: int | None) -> Tensor:
            shape = [size for index, size in enumerate(tensor.shape) if index != dim]
            if shape != (needed := list(total.shape[-call.dims :])):
                raise RuntimeError(f"{self._name}: {name} has shape {shape}, but needs {needed}")
            return broadcastable(tensor.to(wide), dim, rank)

        wide = compute_dtype(total, call.weight, call.bias)
        out = self._plain._run(_Call(total.to(wide), dims=call.dims, eps=call.eps))
        if call.weight is not None:
            out = out * (parameter("weight", call.weight, weight_dim) + call.weight_offset)
        if call.bias is not None:
            out = out + parameter("bias", call.bias, bias_dim)
        return (out.to(total.dtype), total) if self._adds else out.to(total.dtype), 0

    def _run(self, call: _Call) -> Any:
        return self.op(*self._gather(call))

    def _register_autocast(self, key: str) -> None:
        # Whether autocast runs a norm in float32 depends on the device and on PyTorch's version.
        if not dispatch_has_kernel_for_dispatch_key(f"aten::{self._plain._name}", key):
            return
        keyset = DispatchKeySet(getattr(DispatchKey, key))

        def kernel(*args: Any) -> Any:
            with excluding_keys(keyset):
                return self._in_float32(_Call(*self._spread(args)))

        _library.impl(self.op, kernel, key)

    def _in_float32(self, call: _Call) -> Any:
        call = call._replace(weight=_to_float32(call.weight), bias=_to_float32(call.bias))
        dtype = call.x.dtype
        if dtype not in _HALF_DTYPES or (
            call.residual is not None and call.residual.dtype != dtype
        ):
            return self._run(call)
        # Autocast leaves the sum in half precision, and the op gives both outputs one dtype.
        total = call.total()
        out = self._plain._run(call._replace(x=total.float()))
        return (out, total) if self._adds else out


def _norm_rule(adds: bool, dims_position: int, *args: Any) -> Rule:
    dims = args[dims_position] if dims_position < len(args) else 1
    rows = row_labels(args[0], dims)
    labels = *rows, *[None] * (args[0].dim() - len(rows))
    return Rule([labels, broadcast_labels(args[1], labels) if adds else ()], [labels, labels], rows)


sharding_rule("layer_norm")(functools.partial(_norm_rule, False, 3))


sharding_rule("rms_norm")(functools.partial(_norm_rule, False, 2))


sharding_rule("add_layer_norm")(functools.partial(_norm_rule, True, 4))


sharding_rule("add_rms_norm")(functools.partial(_norm_rule, True, 3))


@sharding_rule("_norm_backward")
def _norm_backward_rule(
    grad: Tensor, x: Tensor, weight: Tensor | None, grad_sum: Tensor | None, dims: int, *rest: Any
) -> Rule:
    wants_x, copy_dtype, wants_weight, bias_dtype = rest[-4:]
    rows = row_labels(x, dims)
    labels = *rows, *[None] * (x.dim() - len(rows))
    outputs = [
        labels if wants_x else None,
        None if copy_dtype is None else labels,
        () if wants_weight and weight is not None else None,
        None if bias_dtype is None else (),
    ]
    return Rule([labels, labels, (), labels], outputs, rows, summed=rows)

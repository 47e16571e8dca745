"""What a mixture of experts means, step by step.

A choice is one of a token's experts, and a row is its place when the choices are sorted by expert.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_kernels.ops.activation import SILU, activate
from torch_kernels.ops.gemm._layer import absent, through_activation

# The values of `pairing`.
NO_GATE, HALVES, INTERLEAVED = range(3)


class Gate(NamedTuple):
    """From the columns of the first layer to the hidden ones."""

    activation: int = SILU
    pairing: int = HALVES
    limit: float | None = None
    up_offset: float = 0.0

    def hidden(self, layer: Tensor) -> Tensor:
        if self.pairing == NO_GATE:
            return activate(layer, self.activation)
        gate, factor = self._bounded(*self._parts(layer))
        return activate(gate, self.activation) * factor

    def gradient(self, grad: Tensor, layer: Tensor) -> Tensor:
        if self.pairing == NO_GATE:
            return through_activation(grad, layer, self.activation)
        given = self._parts(layer)
        gate, factor = self._bounded(*given)
        of_gate = through_activation(grad * factor, gate, self.activation)
        of_up = grad * activate(gate, self.activation)
        if self.limit is not None:
            of_gate = of_gate.masked_fill(given[0] > self.limit, 0)
            of_up = of_up.masked_fill(given[1].abs() > self.limit, 0)
        return torch.stack((of_gate, of_up), 1 if self.pairing == HALVES else 2).flatten(1)

    def _parts(self, layer: Tensor) -> tuple[Tensor, Tensor]:
        if self.pairing == INTERLEAVED:
            return layer[:, ::2], layer[:, 1::2]
        return layer[:, : layer.shape[1] // 2], layer[:, layer.shape[1] // 2 :]

    def _bounded(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate, up + self.up_offset if self.up_offset else up


def route(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's token, each choice's row, and the end of each expert's rows."""
    given = experts.flatten().long()
    bins = torch.where((given >= 0) & (given < count), given, count)
    choices = torch.arange(given.shape[0], device=given.device)
    # With distinct keys, any runtime's sort is stable.
    order = (bins * given.shape[0] + choices).sort().indices
    # The further choice counts for none. ONNX Runtime on CUDA cannot sum over an empty axis.
    padded = torch.cat([bins, bins.new_full([1], count)])
    ends = (padded.unsqueeze(1) <= torch.arange(count, device=given.device)).long().sum(0)
    places = order.scatter(0, order, choices).view(experts.shape)
    return order // max(experts.shape[1], 1), places, ends


def sum_of_choices(rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    terms = rows[places.long()].to(torch.promote_types(rows.dtype, torch.float32))
    terms = terms if weights is None else terms * weights.to(terms.dtype).unsqueeze(2)
    return terms.sum(1).to(rows.dtype).contiguous()


def check_shapes(x: Tensor, experts: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> None:
    """For traced and transformed calls, which the core does not see. Gathers would hide these."""
    ranks = [each.dim() for each in (x, experts, w_in, w_out)]
    if ranks != [2, 2, 3, 3] or experts.shape != weights.shape or experts.shape[0] != x.shape[0]:
        shapes = ", ".join(str(list(each.shape)) for each in (x, experts, weights, w_in, w_out))
        raise RuntimeError(
            f"moe: x, experts, weights, w_in and w_out have shapes {shapes}, but need "
            "(tokens, features), (tokens, choices) twice, and a matrix for each expert twice"
        )


def forward(
    product: Callable[..., Tensor],
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    *gate: Any,
) -> tuple[Tensor, ...]:
    """The result, the first layer's, and the routing. `product` is one of `_groups`."""
    check_shapes(x, experts, weights, w_in, w_out)
    sources, places, ends = route(experts, w_in.shape[0])
    layer = product(x[sources], w_in.mT, ends, b_in).contiguous()
    rows = product(Gate(*gate).hidden(layer), w_out.mT, ends, b_out)
    routing = torch.stack((sources.view(places.shape), places)).int()
    return sum_of_choices(rows, places, weights), layer, routing, ends.int()


def by_row(values: Tensor, places: Tensor) -> Tensor:
    """A value for each choice, as a column in the order of the rows."""
    flat = values.flatten()
    return flat.scatter(0, places.flatten().long(), flat).unsqueeze(1)


def gate_backward(
    grad: Tensor, layer: Tensor, weights: Tensor, places: Tensor, needs_hidden: bool, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of the first layer, the weighted hidden layer, and the weights' gradient."""
    dtype, wide, gate = grad.dtype, torch.promote_types(grad.dtype, torch.float32), Gate(*rest)
    grad, layer, factors = grad.to(wide), layer.to(wide), by_row(weights.to(wide), places)
    hidden = gate.hidden(layer)
    return (
        gate.gradient(grad * factors, layer).to(dtype).contiguous(),
        (hidden * factors).to(dtype).contiguous() if needs_hidden else absent(grad).to(dtype),
        (grad * hidden).sum(1)[places.long()].contiguous(),
    )

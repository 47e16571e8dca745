"""Linear layers that share an input, such as attention's Q, K and V."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import Derivative, Gradients
from torch_kernels.ops._core._batching import is_any_mapped, map_reference, mapped_rows
from torch_kernels.ops._core._registration import register, register_backward, register_composite
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import row_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.gemm._layer import is_transposed, parameter_gradients
from torch_kernels.ops.gemm.linear import linear
from torch_kernels.ops.gemm.matmul import gemm_row

_LARGEST_GROUP = 4


def multi_linear(
    x: Tensor, weights: Iterable[Tensor], biases: Iterable[Tensor | None] | None = None
) -> list[Tensor]:
    """`[x @ weight.T + bias for weight, bias in zip(weights, biases)]`, four to a launch.

    Args:
        x: The input, `(..., in_features)`. The weights and biases have its dtype.
        weights: Each `(out_features, in_features)`; `out_features` may differ.
        biases: For each weight, `(out_features,)` or None.
    """
    weights = list(weights)
    biases = [None] * len(weights) if biases is None else list(biases)
    if len(biases) != len(weights):
        raise RuntimeError(
            f"multi_linear: biases has {len(biases)} entries, but needs {len(weights)}: "
            "a tensor or None for each weight"
        )
    outputs: list[Tensor] = []
    for start in range(0, len(weights), _LARGEST_GROUP):
        group = weights[start : start + _LARGEST_GROUP]
        if len(group) == 1:
            outputs.append(linear(x, weights[start], biases[start]))
        else:
            outputs += _OPS[len(group)](x, *group, *biases[start : start + _LARGEST_GROUP])
    return outputs


def _backward_reference(
    grad0: Tensor,
    weight0: Tensor,
    grad1: Tensor,
    weight1: Tensor,
    grad2: Tensor | None = None,
    weight2: Tensor | None = None,
    grad3: Tensor | None = None,
    weight3: Tensor | None = None,
) -> Tensor:
    # Last to first, as autograd adds them, so that compiling changes no bit.
    pairs = (grad3, weight3), (grad2, weight2), (grad1, weight1), (grad0, weight0)
    products = (grad @ weight for grad, weight in pairs if grad is not None and weight is not None)
    return functools.reduce(Tensor.add, products).contiguous()


def _input_gradient(grads: Sequence[Tensor | None], weights: Sequence[Tensor]) -> Tensor | None:
    used = [pair for pair in zip(grads, weights, strict=True) if pair[0] is not None]
    if not used:
        return None
    op = gemm_row.op if len(used) == 1 else multi_linear_backward.op
    out: Tensor = op(*itertools.chain.from_iterable(used))
    return out


def _register_group(count: int) -> NativeRow:
    """The row whose arguments are x, `count` weights, and up to as many biases."""

    def reference(x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        layers = itertools.zip_longest(parameters[:count], parameters[count:])
        return tuple(F.linear(x, weight, bias).contiguous() for weight, bias in layers)

    def forward(ctx: Any, keyset: DispatchKeySet, x: Tensor, *parameters: Any) -> Any:
        _, needs_x, *needs = ctx.needs_input_grad
        weights = parameters[:count]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if any(needs[:count]) else None, *(weights if needs_x else ()))
        ctx.transposed = [is_transposed(weight.stride()) for weight in weights]
        outputs = row.redispatch(keyset, x, *parameters)
        if not needs_x:
            frozen = [out for i, out in enumerate(outputs) if not any(needs[i::count])]
            ctx.mark_non_differentiable(*frozen)
        return outputs

    def backward(ctx: Any, needs: Sequence[bool], *grads: Tensor | None) -> Gradients:
        x, *weights = ctx.saved_tensors
        gradients: list[Tensor | None] = [None] * len(needs)
        if needs[0]:
            gradients[0] = _input_gradient(grads, weights)
        for i, (grad, transposed) in enumerate(zip(grads, ctx.transposed, strict=True), 1):
            if grad is not None:
                gradients[i], gradients[i + count] = parameter_gradients(
                    grad, x if needs[i] else None, transposed, needs[i + count]
                )
        return tuple(gradients)

    def vmap(info: Any, dims: Sequence[int | None], x: Tensor, *parameters: Any) -> tuple[Any, int]:
        if is_any_mapped(dims[1:]):
            return map_reference(row, info, dims, x, *parameters)
        return row.op(mapped_rows("multi_linear", x, dims[0], info.batch_size), *parameters), 0

    row = NativeRow(f"multi_linear_{count}", reference)
    register(
        row,
        derivative=Derivative(forward, backward),
        autocast=lambda cast, *args: tuple(map(cast, args)),
        vmap=vmap,
    )
    return row


_OPS = {count: _register_group(count).op for count in range(2, _LARGEST_GROUP + 1)}

multi_linear_backward = NativeRow("_multi_linear_backward", _backward_reference)
register_backward(multi_linear_backward)

register_composite(
    "multi_linear(Tensor x, Tensor[] weights, Tensor?[]? biases=None) -> Tensor[]", multi_linear
)


def _multi_linear_rule(count: int, x: Any, *parameters: Any) -> Rule:
    def unfused() -> tuple[Tensor, ...]:
        layers = [parameters[i::count] for i in range(count)]
        kinds = {tuple(p.placements for p in layer if p is not None) for layer in layers}
        if x.device_mesh.ndim == 1 or len(kinds) == 1 or not torch.is_grad_enabled():
            return tuple(torch.ops.Kernels.linear(x, *layer) for layer in layers)
        # DTensor cannot add gradients that are Partial and sharded along opposite dimensions of
        # the mesh. Through this, each arrives in the placements of x.
        return tuple(
            torch.ops.Kernels.linear(x.redistribute(placements=x.placements), *layer)
            for layer in layers
        )

    rows, columns = row_labels(x), tuple(f"n{i}" for i in range(count))
    return Rule(
        [(*rows, "k"), *((n, "k") for n in columns), *((n,) for n in columns)],
        [(*rows, n) for n in columns],
        ways=[columns, "k", *rows],
        summed=["k"],
        addends=range(1 + count, 1 + 2 * count),
        unfused=unfused,
    )


for _count in 2, 3, 4:
    sharding_rule(f"multi_linear_{_count}")(functools.partial(_multi_linear_rule, _count))


@sharding_rule("_multi_linear_backward")
def _multi_linear_backward_rule(grad: Tensor, *rest: Any) -> Rule:
    # Every product must become a partial sum, or none.
    rows, columns = (
        row_labels(grad),
        tuple(f"n{i}" for i, x in enumerate(rest[::2]) if x is not None),
    )
    inputs = [labels for i in range(4) for labels in ((*rows, f"n{i}"), (f"n{i}", "k"))]
    return Rule(inputs, [(*rows, "k")], [columns, "k", *rows], summed=columns, grouped=columns)

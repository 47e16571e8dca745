"""From a DTensor to this rank's shard and back, with gradients of any order.

`to_local` and `from_local` alone would not do: they cannot make a partial sum of a replica, and
they return a gradient to its tensor's placements, which may take a gather.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from torch_kernels._torch_compat import without_dispatch_modes
from torch_kernels.ops._core._operands import typical


class Spread(NamedTuple):
    """How a tensor and its gradient lie on the mesh while an op works on their shards."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    gradient_placements: tuple[Placement, ...]
    shape: torch.Size
    # The dimensions from the outermost in memory. A shard may be too small to tell.
    order: list[int]

    def of_gradient(self) -> "Spread":
        return self._replace(
            placements=self.gradient_placements, gradient_placements=self.placements
        )


def memory_order(tensor: Tensor) -> list[int]:
    strides = [typical(stride) for stride in tensor.stride()]
    dims = list(range(len(strides)))
    return dims if 0 in strides else sorted(dims, key=lambda dim: -strides[dim])


class _ToShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, spread: Spread) -> Tensor:
        ctx.spread = spread
        ctx.set_materialize_grads(False)
        placements, addends = list(spread.placements), 1
        for axis, (current, wanted) in enumerate(zip(tensor.placements, placements, strict=True)):
            if wanted.is_partial() and not (type(current) is Partial and current == wanted):
                placements[axis] = Replicate()
                addends *= spread.mesh.size(axis)
        if tuple(placements) != tensor.placements:
            # With grad mode off, redistribute fails on a tensor that requires a gradient.
            tensor = cast(DTensor, tensor.detach()).redistribute(placements=placements)
        shard = tensor.to_local()
        return shard.detach() if addends == 1 else shard / addends

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else from_shard(grad, ctx.spread.of_gradient()), None


class _FromShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, spread: Spread) -> DTensor:
        ctx.spread = spread
        ctx.set_materialize_grads(False)
        order, strides, step = spread.order, [0] * shard.dim(), 1
        for dim in reversed(order):
            strides[dim] = step
            step *= torch.sym_max(spread.shape[dim], 1)
        # Views of the DTensor are planned by its strides, and then taken of the shard.
        if order == sorted(order):
            shard = shard.contiguous()
        else:
            shard = shard.permute(order).contiguous().permute(list(map(order.index, sorted(order))))
        return DTensor.from_local(
            shard.detach(), spread.mesh, spread.placements, shape=spread.shape, stride=(*strides,)
        )

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else to_shard(grad, ctx.spread.of_gradient()), None


to_shard: Callable[[DTensor, Spread], Tensor] = _ToShard.apply
from_shard: Callable[[Tensor, Spread], DTensor] = _FromShard.apply


def guard_saved_shards(pairs: Sequence[tuple[DTensor, Tensor]], outputs: Sequence[Tensor]) -> None:
    """Makes the backward pass of `outputs` refuse a saved shard whose DTensor has been modified.

    Writing to a DTensor does not count as a version of its shard, so autograd would not notice.
    """
    nodes = {out.grad_fn for out in outputs if type(out) is Tensor and out.grad_fn is not None}
    if not nodes:
        return
    watched = []
    # An alias shares a version counter. These hold no memory: a bare DTensor has none.
    with without_dispatch_modes():
        for whole, shard in pairs:
            if type(shard) is Tensor and not whole.is_inference():
                alias = shard.detach()
                alias.data = shard.new_empty(0)
                watched.append((whole.detach(), whole._version, alias))

    def pass_on_versions(grads: Any) -> None:
        for whole, version, alias in watched:
            if whole._version != version:
                torch.autograd.graph.increment_version(alias)

    for node in nodes:
        node.register_prehook(pass_on_versions)

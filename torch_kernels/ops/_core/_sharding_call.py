"""Runs a call with DTensors as one call of the same op on each rank's shards.

This happens above autograd. So the backward pass works on the same shards, with the same kernels,
and has nothing to gather but what the forward pass scattered.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torch_kernels.ops._core._sharding_local import (
    Spread,
    from_shard,
    guard_saved_shards,
    memory_order,
    to_shard,
)
from torch_kernels.ops._core._sharding_plan import Label, Planner, Rule, locate

_REPLICATE, _PARTIAL = Replicate(), Partial()


def run_on_shards(op: Any, make_rule: Callable[..., Rule], args: Sequence[Any]) -> Any:
    """`op(*args)`, split as `make_rule(*args)` allows."""
    mesh = next(arg.device_mesh for arg in args if isinstance(arg, DTensor))
    if mesh.get_coordinate() is None:
        raise RuntimeError(f"{_name(op)}: this rank is not part of the tensors' mesh {mesh}")
    tensors = {
        position: _on_mesh(op, position, arg, mesh)
        for position, arg in enumerate(args)
        if isinstance(arg, Tensor)
    }
    args = [tensors.get(position, arg) for position, arg in enumerate(args)]
    rule = make_rule(*args)
    planner = Planner(rule, {**tensors})
    splits = [planner.split(mesh.size(axis), _sharded(tensors, axis)) for axis in range(mesh.ndim)]
    if planner.gathers_for_fusion and rule.unfused is not None:
        return rule.unfused()
    drawn_once = []
    if planner.can_split(rule.random):
        drawn_once = [axis for axis, cut in enumerate(splits) if not cut and mesh.size(axis) > 1]
        splits = [{rule.random} if axis in drawn_once else cut for axis, cut in enumerate(splits)]

    def spread(dims: dict[Label, int], is_summed: bool, shape: Any, order: list[int]) -> Spread:
        pairs = [_placements(split, dims, is_summed, rule) for split in splits]
        placements, gradient_placements = zip(*pairs, strict=True)
        return Spread(mesh, placements, gradient_placements, torch.Size(shape), order)

    for position, tensor in tensors.items():
        dims, is_summed = planner.dims.get(position, {}), position in rule.addends
        args[position] = to_shard(
            tensor, spread(dims, is_summed, tensor.shape, memory_order(tensor))
        )
    results = op(*args)
    shards = (results,) if isinstance(results, Tensor) else results

    outputs = []
    for index, shard in enumerate(shards):
        labels = rule.outputs[index] if rule.outputs else None
        dims, shape = locate(labels or (), shard.dim()), list(shard.shape)
        for label in set().union(*splits) & dims.keys():
            shape[dims[label]] = planner.sizes[label]
        like = rule.layouts[index] if rule.layouts and labels is not None else None
        order = list(range(shard.dim())) if like is None else memory_order(like)
        out = from_shard(shard, spread(dims, labels is not None, shape, order))
        outputs.append(_replicated_along(out, drawn_once))
    inputs = [(tensor, args[position]) for position, tensor in tensors.items()]
    guard_saved_shards([*inputs, *zip(outputs, shards, strict=True)], shards)
    return outputs[0] if isinstance(results, Tensor) else tuple(outputs)


def _name(op: Any) -> str:
    return str(op.name().rpartition("::")[2])


def _on_mesh(op: Any, position: int, tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    if isinstance(tensor, DTensor):
        if tensor.device_mesh == mesh:
            return tensor
        problem = f"is on the mesh {tensor.device_mesh}, but needs the other tensors' {mesh}"
    elif tensor.numel() == 1 or DTensor._op_dispatcher._allow_implicit_replication:
        return DTensor.from_local(tensor, mesh, [_REPLICATE] * mesh.ndim)
    else:
        problem = "is a plain tensor, but needs to be a DTensor as another argument is"
    raise RuntimeError(f"{_name(op)}: {op._schema.arguments[position].name} {problem}")


def _sharded(tensors: dict[int, DTensor], axis: int) -> dict[int, int | None]:
    return {
        position: placement.dim % tensor.dim() if type(placement) is Shard else None
        for position, tensor in tensors.items()
        if not (placement := tensor.placements[axis]).is_replicate() and not placement.is_partial()
    }


def _placements(
    split: set[Label], dims: dict[Label, int], is_summed: bool, rule: Rule
) -> tuple[Placement, Placement]:
    """Those of a tensor and of its gradient, along a dimension of the mesh that divides `split`."""
    if not split:
        return _REPLICATE, _REPLICATE
    for label in split:
        if label in dims:
            return Shard(dims[label]), Shard(dims[label])
    if is_summed and not split.isdisjoint(rule.summed):
        return _PARTIAL, _REPLICATE
    return _REPLICATE, _PARTIAL


def _replicated_along(tensor: DTensor, axes: Sequence[int]) -> DTensor:
    if not axes:
        return tensor
    placements = [_REPLICATE if axis in axes else old for axis, old in enumerate(tensor.placements)]
    return tensor.redistribute(placements=placements)

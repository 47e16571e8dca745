"""From which sizes on packing repays what it costs."""

from typing import NamedTuple

import torch
from torch.fx import Node
from torch.nn.attention import SDPBackend

from torch_kernels.ops._core._operands import typical
from torch_kernels.rewrite._target import HALVES, Target
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import dtype, needs_gradient, operands, shape, value

_LEAST_FLOPS_ON_CPU = 1e9
# A GPU's rough rates: on our kernels, on another's tensor cores, and in float32.
_HOPPER_FLOPS, _HALF_FLOPS, _FLOAT_FLOPS = 6e14, 2e14, 3e13
# Forward products that take this long hide the host's wait. A backward pass triples them.
_LEAST_SECONDS = 1.5e-3
# Where they are shorter than this on average, the host sets the pace, and packing only adds to its
# launches. Attention that stays padded adds some to each layer.
_LEAST_SECONDS_PER_PRODUCT, _WITH_PADDED_ATTENTION = 130e-6, 300e-6

# Of a sequence's attention, for each of a CPU's threads: several times as long as a call takes.
_LEAST_FLOPS_APART = 1e7


class Work(NamedTuple):
    """Of a graph."""

    flops_per_token: int
    products: int


def least_tokens(
    target: Target, values: Node, work: Work, *, packs_attention: bool, has_cuda_graphs: bool
) -> float:
    if not target.minds_sizes:
        return 0
    passes, device = 3 if needs_gradient(values) else 1, value(values).device
    # An exported model has no device yet, but a CPU is what mostly runs float32.
    is_for_cpu = target is Target.EXPORT and dtype(values) not in HALVES
    if is_for_cpu or (target is Target.DEVICE and device.type == "cpu"):
        return _LEAST_FLOPS_ON_CPU / passes / work.flops_per_token
    seconds = _LEAST_SECONDS / passes
    if not has_cuda_graphs:
        each = _LEAST_SECONDS_PER_PRODUCT if packs_attention else _WITH_PADDED_ATTENTION
        seconds = max(seconds, work.products * each)
    return seconds * _rate(target, dtype(values), device) / work.flops_per_token


def repays_attending_apart(graph: Graph, sdpa: Node) -> bool:
    """On the CPU our attention calls SDPA for each packed sequence, unless it has a gradient."""
    q, *_, dropout = operands(sdpa)[:5]
    if graph.target is not Target.DEVICE or not value(q).is_cpu or needs_gradient(sdpa) or dropout:
        return False
    if SDPBackend.FLASH_ATTENTION not in graph.modes[sdpa].sdpa_backends:
        return False
    _, heads, length, head_size = map(typical, shape(q))
    return bool(4 * heads * length**2 * head_size >= _LEAST_FLOPS_APART * torch.get_num_threads())


def _rate(target: Target, element: torch.dtype, device: torch.device) -> float:
    if target.why_unserved("linear", element, device) is None:
        return _HOPPER_FLOPS
    return _HALF_FLOPS if element in HALVES else _FLOAT_FLOPS

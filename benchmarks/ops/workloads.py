"""The project's cases: the toolkit's workloads on our shapes, against our choice of peers."""

import math
import random
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
import yaml
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_kernels.benchmark import Workload, workloads

Shape = tuple[int, ...]

_ELEMENTWISE_SHAPE = (2**16, 2**10)


def load_shapes() -> dict[str, list[Shape]]:
    sets = yaml.safe_load(Path(__file__).with_name("shapes.yaml").read_text(encoding="utf-8"))
    return {name: [tuple(shape) for shape in shapes] for name, shapes in sets.items()}


def random_shapes(count: int, seed: int) -> list[Shape]:
    """Aligned shapes, log-uniform: 1 to 16384 tokens, and widths from 256 to 16384."""
    generator = random.Random(seed)

    def log_uniform(low: int, high: int, multiple: int) -> int:
        value = math.exp(generator.uniform(math.log(low), math.log(high)))
        return max(1, round(value / multiple)) * multiple

    return [
        (log_uniform(1, 16384, 1), log_uniform(256, 16384, 8), log_uniform(256, 16384, 8))
        for _ in range(count)
    ]


def forward(group: str, shape: Shape) -> Workload:
    return replace(workloads.linear(shape), name=group)


def backward(group: str, shape: Shape) -> list[Workload]:
    return [replace(workload, name=group) for workload in workloads.linear_gradients(shape)]


def odd(group: str, shape: Shape) -> Workload:
    return replace(forward(group, shape), peer=_linear_on_padded_copies)


def _linear_on_padded_copies(x: Tensor, weight: Tensor) -> Tensor:
    """cuBLAS on 16-byte aligned copies, with the contiguous result that `F.linear` gives."""
    n, k = weight.shape
    if k % 8:
        x = F.pad(x, (0, -k % 8))
    return F.linear(x, F.pad(weight, (0, -k % 8, 0, -n % 8)))[:, :n].contiguous()


def linear_gelu(group: str, shape: Shape) -> Workload:
    fused = workloads.linear(shape, bias=True, activation="gelu")
    return replace(fused, name=group, label=fused.label.removesuffix(", gelu"))


def gelu(group: str) -> list[Workload]:
    """Against plain streams: PyTorch's cheapest kernels that move the same bytes."""
    value = workloads.gelu(_ELEMENTWISE_SHAPE)
    gradient = workloads.gelu_backward(_ELEMENTWISE_SHAPE)
    return [
        replace(value, name=group, label="forward, 2^26", peer=torch.neg),
        replace(gradient, name=group, label="backward, 2^26", peer=torch.add),
    ]


def gemm(group: str, shape: Shape) -> Workload:
    return replace(workloads.gemm(shape), name=group)


def attention(group: str, shape: Shape, *, backward: bool) -> list[Workload]:
    cases = (
        workloads.flash_attention(
            shape, causal=causal, backward=backward, pytorch=_flash_attention_2
        )
        for causal in (False, True)
    )
    return [replace(case, name=group, label=case.label.removesuffix(", fwd+bwd")) for case in cases]


def _flash_attention_2(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

"""What is raced: each row's inputs, our call, its peer and its oracle."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
import yaml
from torch import Tensor

import torch_kernels  # noqa: F401  (registers the ops)

Shape = tuple[int, int, int]
Function = Callable[..., Tensor]

_GELU = 1
_ELEMENTWISE_SIZE = 2**26
_RANDOM_SHAPE_COUNT = 30

_ops = torch.ops.Kernels


@dataclass(frozen=True)
class Workload:
    """One row of the results.

    `pytorch` computes the same result as `ours` and, in float64, is the oracle. It is also the
    peer, unless `peer` is given. Row i of the result depends only on row i of the first
    `row_inputs` inputs, so that checking a sample of rows is cheap.
    """

    group: str
    label: str
    input_shapes: list[tuple[int, ...]]
    ours: Function
    pytorch: Function
    peer: Function | None = None
    transposed: tuple[int, ...] = ()
    row_inputs: int = 1
    flops: int = 0
    bytes_moved: int = 0

    def make_inputs(self, dtype: torch.dtype) -> list[Tensor]:
        inputs = [torch.randn(shape, device="cuda", dtype=dtype) for shape in self.input_shapes]
        return [x.T if index in self.transposed else x for index, x in enumerate(inputs)]


def load_shapes() -> dict[str, list[Shape]]:
    sets = yaml.safe_load(Path(__file__).with_name("shapes.yaml").read_text(encoding="utf-8"))
    return {name: [(m, n, k) for m, n, k in shapes] for name, shapes in sets.items()}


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


def _label(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def forward(group: str, shape: Shape, peer: Function | None = None) -> Workload:
    m, n, k = shape
    return Workload(
        group, _label(shape), [(m, k), (n, k)], _ops.linear, F.linear, peer, flops=2 * m * n * k
    )


def backward(group: str, shape: Shape) -> Iterator[Workload]:
    """The products behind the gradients of `F.linear`, on the layouts that autograd has."""
    m, n, k = shape
    for name, shapes, transposed in [("dx", [(m, n), (n, k)], ()), ("dw", [(m, n), (m, k)], (0,))]:
        label = f"{_label(shape)}, {name}"
        yield Workload(
            group, label, shapes, _ops.gemm, torch.mm, transposed=transposed, flops=2 * m * n * k
        )


def _linear_on_padded_copies(x: Tensor, weight: Tensor) -> Tensor:
    """cuBLAS on 16-byte aligned copies, with the contiguous result that `F.linear` gives."""
    n, k = weight.shape
    if k % 8:
        x = F.pad(x, (0, -k % 8))
    return F.linear(x, F.pad(weight, (0, -k % 8, 0, -n % 8)))[:, :n].contiguous()


def _linear_gelu(shape: Shape) -> Workload:
    m, n, k = shape
    return Workload(
        "linear_gelu",
        _label(shape),
        [(m, k), (n, k), (n,)],
        lambda x, weight, bias: _ops.linear(x, weight, bias, None, _GELU),
        lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)),
        flops=2 * m * n * k,
    )


def _gelu() -> Iterator[Workload]:
    """Against plain streams: PyTorch's cheapest kernels that move the same bytes."""
    shape = (_ELEMENTWISE_SIZE // 1024, 1024)
    tensor_bytes = 2 * _ELEMENTWISE_SIZE
    yield Workload(
        "gelu", "forward, 2^26", [shape], _ops.gelu, F.gelu, torch.neg, bytes_moved=2 * tensor_bytes
    )
    yield Workload(
        "gelu",
        "backward, 2^26",
        [shape, shape],
        lambda grad, x: _ops._activation_backward(grad, x, _GELU),
        torch.ops.aten.gelu_backward,
        torch.add,
        row_inputs=2,
        bytes_moved=3 * tensor_bytes,
    )


def all_workloads() -> Iterator[Workload]:
    shapes = load_shapes()
    dense = shapes["model"] + shapes["square"]
    yield from (forward("forward", shape) for shape in dense)
    for shape in dense:
        yield from backward("backward", shape)
    yield from (forward("odd", shape, _linear_on_padded_copies) for shape in shapes["odd"])
    yield from (forward("decode", shape) for shape in shapes["decode"])
    yield from map(_linear_gelu, shapes["linear_gelu"])
    yield from _gelu()
    # The cost model is never fitted to these.
    yield from (forward("random", shape) for shape in random_shapes(_RANDOM_SHAPE_COUNT, seed=0))

"""The fused layers' cases."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_kernels
from benchmarks.harness.case import DTYPE, INDUCTOR, INDUCTOR_UPCAST, Case
from benchmarks.ops.workloads import Shape
from torch_kernels.benchmark._entry import BASELINE
from torch_kernels.benchmark._shapes import label
from torch_kernels.benchmark.workloads import Function
from torch_kernels.ops.rope import rope as our_rope

_EPS = 1e-5


class Input(NamedTuple):
    """Normally distributed values, or with `classes`, uniform indices."""

    shape: Shape
    std: float = 1.0
    mean: float = 0.0
    classes: int = 0

    def make(self, device: str) -> Tensor:
        if self.classes:
            return torch.randint(self.classes, self.shape, device=device)
        return torch.empty(self.shape, dtype=DTYPE, device=device).normal_(self.mean, self.std)


def _layer(
    name: str,
    inputs: list[Input],
    ours: Function,
    pytorch: Function,
    outputs: list[Shape],
    *,
    backward: bool = False,
    stream: tuple[tuple[int, int], ...] = (),
    **options: Any,
) -> Case:
    """`pytorch` is raced eagerly and compiled. `backward` trains all floating inputs."""
    gradients = [Input(shape) for shape in outputs if shape and backward]
    shapes = outputs + [each.shape for each in inputs] * backward
    return Case(
        name,
        partial(_make, inputs + gradients),
        ours,
        pytorch,
        {BASELINE: pytorch},
        sum(map(math.prod, shapes)),
        compiled={INDUCTOR: pytorch},
        trained=tuple(i for i, each in enumerate(inputs) if backward and not each.classes),
        gradient_count=len(gradients),
        stream=stream,
        bytes_moved=DTYPE.itemsize * sum((reads + 1) * size for reads, size in stream),
        **options,
    )


def _make(inputs: list[Input], device: str) -> list[Tensor]:
    return [each.make(device) for each in inputs]


def _weight(outputs: int, inputs: int) -> Input:
    return Input((outputs, inputs), inputs**-0.5)


def _pytorch_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)


def gelu_mlp(shape: Shape) -> Case:
    tokens, width, hidden = shape
    first, second = (
        [_weight(n, k), Input((n,), 0.1)] for n, k in [(hidden, width), (width, hidden)]
    )
    return _layer(
        label(shape),
        [Input((tokens, width)), *first, *second],
        torch_kernels.mlp,
        _pytorch_mlp,
        [(tokens, width)],
        backward=True,
        memory="saved",
        flops=12 * math.prod(shape),
    )


def _pytorch_swiglu(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, w_gate)) * F.linear(x, w_up), w_down)


def swiglu_mlp(shape: Shape) -> Case:
    tokens, width, hidden = shape
    return _layer(
        label(shape),
        [Input((tokens, width)), *[_weight(hidden, width)] * 2, _weight(width, hidden)],
        torch_kernels.gated_mlp,
        _pytorch_swiglu,
        [(tokens, width)],
        backward=True,
        memory="saved",
        flops=18 * math.prod(shape),
    )


def _our_projections(x: Tensor, *weights: Tensor) -> list[Tensor]:
    return torch_kernels.multi_linear(x, weights)


def _pytorch_projections(x: Tensor, *weights: Tensor) -> list[Tensor]:
    return [F.linear(x, weight) for weight in weights]


def qkv(shape: Shape, *, backward: bool) -> Case:
    tokens, width, *outputs = shape
    return _layer(
        f"{tokens} x {tuple(outputs)} x {width}, {'fwd+bwd' if backward else 'fwd'}",
        [Input((tokens, width)), *(_weight(n, width) for n in outputs)],
        _our_projections,
        _pytorch_projections,
        [(tokens, n) for n in outputs],
        backward=backward,
        flops=(6 if backward else 2) * tokens * width * sum(outputs),
    )


def _norm(function: Function, activations: int, *inputs: Tensor) -> Any:
    width = inputs[0].shape[-1]
    return function(*inputs[:activations], (width,), *inputs[activations:], eps=_EPS)


def _pytorch_add_norm(function: Function, x: Tensor, residual: Tensor, *rest: Tensor) -> Any:
    total = x + residual
    return _norm(function, 1, total, *rest), total


def norm(name: str, shape: Shape, *, backward: bool) -> Case:
    """`name` is that of our function."""
    activations = 2 if name.startswith("add_") else 1
    function = getattr(F, name.removeprefix("add_"))
    weight, bias = Input(shape[-1:], 0.1, 1.0), Input(shape[-1:], 0.1)
    elements = math.prod(shape)
    # Backward reads the norm's input and each output's gradient. One gradient serves both inputs.
    stream = (1, activations * elements), (1 + activations, elements)
    return _layer(
        f"{name}, {label(shape)}",
        [*[Input(shape)] * activations, weight, *([bias] if function is F.layer_norm else [])],
        partial(_norm, getattr(torch_kernels, name), activations),
        partial(_pytorch_add_norm, function) if activations == 2 else partial(_norm, function, 1),
        [shape] * activations,
        backward=backward,
        stream=stream if backward else stream[:1],
    )


def _our_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return our_rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


def _pytorch_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def embed(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    return embed(q.transpose(1, 2)), embed(k.transpose(1, 2))


def rope(shape: Shape) -> Case:
    batch, length, heads, key_heads, head_size = shape
    tensors: list[Shape] = [(batch, length, count, head_size) for count in (heads, key_heads)]
    return _layer(
        f"{batch} x {length}, {heads}/{key_heads} heads of {head_size}",
        [*map(Input, tensors), *[Input((length, head_size), 0.5**0.5)] * 2],
        _our_rope,
        _pytorch_rope,
        tensors,
        # Reading two tables moves as much as reading and writing one.
        stream=((1, sum(map(math.prod, tensors)) + length * head_size),),
    )


def _pytorch_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    # The oracle gets every input in float64.
    return F.cross_entropy(F.linear(x, weight), target.long())


def _pytorch_upcast_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def loss(shape: Shape) -> Case:
    tokens, width, vocabulary = shape
    case = _layer(
        label(shape),
        [Input((tokens, width)), _weight(vocabulary, width), Input((tokens,), classes=vocabulary)],
        torch_kernels.linear_cross_entropy,
        _pytorch_loss,
        [()],
        backward=True,
        memory="peak",
        flops=6 * math.prod(shape),
    )
    return replace(case, compiled={**case.compiled, INDUCTOR_UPCAST: _pytorch_upcast_loss})

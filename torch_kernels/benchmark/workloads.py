"""What is raced: each op's inputs, variants, oracle and amount of work."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_kernels
from torch_kernels.benchmark._shapes import Shape, label
from torch_kernels.ops.activation import GELU, NONE, Activation, activate, activation_code
from torch_kernels.ops.backends import BACKENDS

Outputs = Tensor | tuple[Tensor, ...]
Function = Callable[..., Any]

_SAMPLED_ROWS = 256
_ORACLE_QUERIES = 2048

_ops = torch.ops.Kernels


def _some_rows(x: Tensor) -> Tensor:
    if len(x) <= _SAMPLED_ROWS:
        return x
    # In integers, because float32 cannot count the rows of a long vector.
    return x[torch.arange(_SAMPLED_ROWS, device=x.device) * (len(x) - 1) // (_SAMPLED_ROWS - 1)]


def _last_head(x: Tensor) -> Tensor:
    return x[-1:, -1:]


@dataclass(frozen=True)
class Workload:
    """One case of one op. Each function maps the inputs to a tensor, or to a tuple of them.

    Attributes:
        name: The op, or the group of cases.
        label: The case.
        input_shapes: The inputs are normally distributed.
        ours: Our op, on whichever kernel it chooses.
        pytorch: The same in PyTorch. Its error sets the bar for ours.
        peer: What we race, if that is not `pytorch`. Its result is not checked.
        oracle: What runs in float64, if that is not `pytorch`.
        backends: Our op on each kernel that can be asked for by name.
        transposed: The indices of the inputs that are transposed views.
        sample: Picks the part of an output that is checked against float64. That part depends only
            on the same part of the first `sampled_inputs` inputs, and on the whole of the rest.
        flops: The matrix arithmetic of one call.
        output_elements: How many elements one call returns.
    """

    name: str
    label: str
    input_shapes: list[Shape]
    ours: Function
    pytorch: Function
    peer: Function | None = None
    oracle: Function | None = None
    backends: Mapping[str, Function] = field(default_factory=dict)
    transposed: tuple[int, ...] = ()
    sample: Callable[[Tensor], Tensor] = _some_rows
    sampled_inputs: int = 1
    flops: int = 0
    output_elements: int = 0

    def make_inputs(self, dtype: torch.dtype, device: torch.device | str) -> list[Tensor]:
        inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in self.input_shapes]
        return [x.T if index in self.transposed else x for index, x in enumerate(inputs)]

    def bytes_moved(self, dtype: torch.dtype) -> int:
        """The least that a call can move: each input read once, and each output written once."""
        return dtype.itemsize * (sum(map(math.prod, self.input_shapes)) + self.output_elements)


def as_tuple(outputs: Outputs) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def gemm(shape: Shape, *, transpose_a: bool = False, transpose_b: bool = True) -> Workload:
    """An M x N x K product. By default b is a transposed view, as `F.linear`'s weight is."""
    m, n, k = shape
    product: Function = torch_kernels.gemm
    return Workload(
        "gemm",
        label(shape),
        [(k, m) if transpose_a else (m, k), (n, k) if transpose_b else (k, n)],
        _ops.gemm,
        torch.mm,
        backends={name: functools.partial(product, backend=name) for name in BACKENDS},
        transposed=(0,) * transpose_a + (1,) * transpose_b,
        flops=2 * m * n * k,
        output_elements=m * n,
    )


def linear_gradients(shape: Shape) -> list[Workload]:
    """The products behind the gradients of `F.linear`, on the layouts that autograd has."""
    m, n, k = shape
    dx = gemm((m, k, n), transpose_b=False)
    dw = gemm((n, k, m), transpose_a=True, transpose_b=False)
    return [replace(dx, label=f"{label(shape)}, dx"), replace(dw, label=f"{label(shape)}, dw")]


def linear(shape: Shape, *, bias: bool = False, activation: Activation | None = None) -> Workload:
    """M tokens through a layer of N outputs and K inputs."""
    m, n, k = shape
    code = activation_code("linear", activation)

    def ours(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        return _ops.linear(x, weight, bias, None, code)

    def pytorch(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return activate(F.linear(x, weight, bias), code)

    return Workload(
        "linear",
        label(shape) if code == NONE else f"{label(shape)}, {activation}",
        [(m, k), (n, k), (n,)] if bias else [(m, k), (n, k)],
        ours,
        pytorch,
        backends={"cutlass": ours},
        flops=2 * m * n * k,
        output_elements=m * n,
    )


def gelu(shape: Shape) -> Workload:
    return Workload(
        "gelu",
        label(shape),
        [shape],
        _ops.gelu,
        F.gelu,
        backends={"cuda": _ops.gelu},
        output_elements=math.prod(shape),
    )


def gelu_backward(shape: Shape) -> Workload:
    def ours(grad: Tensor, x: Tensor) -> Any:
        return _ops._activation_backward(grad, x, GELU)

    return replace(
        gelu(shape),
        name="gelu_backward",
        input_shapes=[shape, shape],
        ours=ours,
        pytorch=torch.ops.aten.gelu_backward,
        backends={"cuda": ours},
        sampled_inputs=2,
    )


def flash_attention(
    shape: Shape,
    *,
    causal: bool = False,
    backward: bool = False,
    pytorch: Function = F.scaled_dot_product_attention,
) -> Workload:
    """Self-attention on (batch, heads, sequence, head size).

    With `backward`, a fourth input is the output's gradient, and the result is the output with
    the gradients of q, k and v. `pytorch` is called as `F.scaled_dot_product_attention` is.
    """
    batch, heads, length, head_size = shape
    ours: Function = functools.partial(torch_kernels.flash_attention, causal=causal)
    triton: Function = functools.partial(ours, backend="triton")
    pytorch = functools.partial(pytorch, is_causal=causal)
    if backward:
        ours, triton = _with_gradients(ours), _with_gradients(triton)
        pytorch = _with_gradients(pytorch)
    # By convention, the backward pass counts as five products, and a causal mask halves them all.
    products = 7 if backward else 2
    input_count = 4 if backward else 3
    return Workload(
        "flash_attention",
        label(shape) + (", causal" if causal else "") + (", fwd+bwd" if backward else ""),
        [shape] * input_count,
        ours,
        pytorch,
        oracle=functools.partial(_attention_in_chunks, causal=causal),
        backends={"triton": triton},
        sample=_last_head,
        sampled_inputs=input_count,
        flops=products * batch * heads * length**2 * head_size * (1 if causal else 2),
        output_elements=(4 if backward else 1) * math.prod(shape),
    )


def _with_gradients(attention: Function) -> Function:
    """Its inputs are those of `attention`, and then the output's gradient."""

    def forward_and_backward(*inputs: Tensor) -> tuple[Tensor, ...]:
        # New leaves, because autograd ties a leaf to the stream that first used it, and a CUDA
        # graph must not wait on another. On this thread, so that last_kernel() sees the launches.
        leaves = [x.detach().requires_grad_() for x in inputs[:3]]
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            out = attention(*leaves, *inputs[3:-1])
            return out.detach(), *torch.autograd.grad(out, leaves, inputs[-1])

    return forward_and_backward


def _attention_in_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad: Tensor | None = None,
    *,
    causal: bool,
    mask: Tensor | None = None,
) -> Outputs:
    """The definition, on a few queries at a time: a long sequence's scores take gigabytes."""
    scale = q.shape[-1] ** -0.5
    out, grad_q, grad_k, grad_v = (torch.zeros_like(x) for x in (q, q, k, v))
    positions = torch.arange(q.shape[-2], device=q.device)
    for start in range(0, len(positions), _ORACLE_QUERIES):
        rows = slice(start, start + _ORACLE_QUERIES)
        scores = scale * q[:, :, rows] @ k.mT
        if causal:
            scores.masked_fill_(positions > positions[rows, None], -math.inf)
        if mask is not None:
            scores.masked_fill_(~mask.expand(-1, -1, len(positions), -1)[:, :, rows], -math.inf)
        weights = scores.softmax(-1)
        out[:, :, rows] = weights @ v
        if grad is not None:
            row_sums = (grad[:, :, rows] * out[:, :, rows]).sum(-1, keepdim=True)
            grad_scores = scale * weights * (grad[:, :, rows] @ v.mT - row_sums)
            grad_q[:, :, rows] = grad_scores @ k
            grad_k += grad_scores.mT @ q[:, :, rows]
            grad_v += weights.mT @ grad[:, :, rows]
    return out if grad is None else (out, grad_q, grad_k, grad_v)

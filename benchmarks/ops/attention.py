"""The cases of `torch_kernels.attention`."""

import functools
import math
import random
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_kernels
from benchmarks.ops.workloads import Shape
from torch_kernels.benchmark import Workload
from torch_kernels.benchmark._shapes import label
from torch_kernels.benchmark.workloads import (
    Function,
    Outputs,
    _attention_in_chunks,
    _last_head,
    _with_gradients,
)

DETERMINISTIC = "deterministic"
SDPA_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass(frozen=True)
class AttentionCase:
    """One row of a table. Its inputs are q, k, v, any mask, and for `backward` the gradient.

    Attributes:
        label: The case.
        q_shape: Batch, heads, queries, head size.
        kv_shape: The same for the keys and values.
        causal: Whether query i sees only keys 0 to i.
        backward: Whether the gradients of q, k and v are computed too.
        lengths: If any, how many keys of each sequence a boolean mask shows.
        mask_rows: That mask is `(batch, 1, mask_rows, keys)`.
        also_deterministic: Whether our deterministic mode is measured too.
        also_stream: Whether a plain stream of the bytes of k and v is raced too.
    """

    label: str
    q_shape: Shape
    kv_shape: Shape
    causal: bool = False
    backward: bool = False
    lengths: tuple[int, ...] = ()
    mask_rows: int = 1
    also_deterministic: bool = False
    also_stream: bool = False

    @property
    def flops(self) -> int:
        """Padding is no work, and neither is the half that a causal mask hides."""
        batch, heads, queries, width = self.q_shape
        keys = sum(self.lengths) or batch * self.kv_shape[2]
        products = 7 if self.backward else 2
        return products * heads * queries * keys * width * (1 if self.causal else 2)

    def step(self, attention: Function) -> Function:
        """What is timed, for a function with the signature of SDPA."""
        is_grouped = self.q_shape[1] != self.kv_shape[1]
        forward = functools.partial(attention, is_causal=self.causal, enable_gqa=is_grouped)
        return _with_gradients(forward) if self.backward else forward

    def peer(self, name: str) -> Function:
        """The step on one of `SDPA_BACKENDS`."""
        return self.step(functools.partial(_sdpa_on, SDPA_BACKENDS[name]))

    def workload(self, group: str) -> Workload:
        shapes = [self.q_shape, self.kv_shape, self.kv_shape]
        return _AttentionWorkload(
            group,
            self.label,
            shapes + [self.q_shape] * self.backward,
            self.step(torch_kernels.attention),
            self.step(F.scaled_dot_product_attention),
            oracle=self._oracle,
            sample=_last_head,
            sampled_inputs=3 + bool(self.lengths) + self.backward,
            flops=self.flops,
            output_elements=sum(map(math.prod, [self.q_shape, *shapes * self.backward])),
            case=self,
        )

    def _oracle(self, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Outputs:
        mask = rest[0].bool() if self.lengths else None
        grad = rest[-1] if self.backward else None
        return _attention_in_chunks(q, k, v, grad, causal=self.causal, mask=mask)


@dataclass(frozen=True)
class _AttentionWorkload(Workload):
    case: AttentionCase = field(kw_only=True)

    def make_inputs(self, dtype: torch.dtype, device: torch.device | str) -> list[Tensor]:
        inputs = super().make_inputs(dtype, device)
        if self.case.lengths:
            lengths = torch.tensor(self.case.lengths, device=device).view(-1, 1, 1, 1)
            is_live = torch.arange(self.case.kv_shape[2], device=device) < lengths
            inputs.insert(3, is_live.repeat(1, 1, self.case.mask_rows, 1))
        return inputs


def _sdpa_on(backend: SDPBackend, *inputs: Any, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*inputs, **options)


def dense(shape: Shape, *, backward: bool) -> list[AttentionCase]:
    return [
        AttentionCase(name, shape, shape, causal, backward, also_deterministic=backward)
        for name, causal in [(label(shape), False), (f"{label(shape)}, causal", True)]
    ]


def padded(shape: Shape, *, backward: bool) -> list[AttentionCase]:
    """The same lengths, uniform from an eighth to full, as a mask of one row and of every row."""
    batch, _, length, _ = shape
    generator = random.Random(0)
    lengths = tuple(generator.randint(length // 8, length) for _ in range(batch))
    prefix = f"{label(shape)}, {sum(lengths) / (batch * length):.0%} live"
    return [
        AttentionCase(f"{prefix}, {form}", shape, shape, False, backward, lengths, rows)
        for form, rows in [("(B, 1, 1, S)", 1), ("(B, 1, S, S)", length)]
    ]


def decode(shape: Shape) -> AttentionCase:
    batch, cache, heads, key_heads, width = shape
    return AttentionCase(
        f"{batch} x {cache}, {heads}/{key_heads} heads of {width}",
        (batch, heads, 1, width),
        (batch, key_heads, cache, width),
        also_stream=True,
    )


def memory(shapes: list[Shape]) -> list[AttentionCase]:
    """Each kind of call at each length. The mask hides half of the keys."""
    return [
        AttentionCase(
            f"{label(shape)}, {'(B, 1, 1, S)' if masked else 'causal'}, {passes}",
            shape,
            shape,
            causal=not masked,
            backward=backward,
            lengths=(shape[2] // 2,) * shape[0] if masked else (),
            also_deterministic=backward,
        )
        for passes, backward in [("fwd", False), ("fwd+bwd", True)]
        for masked in (False, True)
        for shape in shapes
    ]

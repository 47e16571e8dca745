"""The cases of `torch_kernels.attention`. Their inputs are q, k, v, any mask, and any gradient."""

import math
import random
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_kernels
from benchmarks.harness.case import CUDNN, DTYPE, Case
from benchmarks.ops.workloads import Shape
from torch_kernels.benchmark._shapes import label
from torch_kernels.benchmark.workloads import Outputs, _attention_in_chunks, _last_head

SDPA_BACKENDS = {
    CUDNN: SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# From here on two input sets overflow L2 many times.
_LONG_CALL_FLOPS = 2e11


def _case(
    name: str,
    q_shape: Shape,
    kv_shape: Shape,
    *,
    causal: bool = False,
    backward: bool = False,
    lengths: tuple[int, ...] = (),
    mask_rows: int = 1,
) -> Case:
    """With `lengths`, a boolean mask of `(batch, 1, mask_rows, keys)` shows so many keys."""
    batch, heads, queries, head_size = q_shape
    # Padding is no work, and neither is the half that a causal mask hides.
    keys = sum(lengths) or batch * kv_shape[2]
    flops = (7 if backward else 2) * heads * queries * keys * head_size * (1 if causal else 2)
    shapes = [q_shape, kv_shape, kv_shape] + [q_shape] * backward
    output_elements = sum(map(math.prod, [q_shape, *shapes[:3] * backward]))
    options = {"is_causal": causal, "enable_gqa": heads != kv_shape[1]}
    return Case(
        name,
        partial(_inputs, shapes, lengths, mask_rows),
        partial(torch_kernels.attention, **options),
        None,
        {name: partial(sdpa_on, name, **options) for name in SDPA_BACKENDS},
        output_elements,
        oracle=partial(_oracle, causal, bool(lengths), backward),
        trained=(0, 1, 2) * backward,
        sample=_last_head,
        sampled_inputs=3 + bool(lengths) + backward,
        flops=flops,
        bytes_moved=DTYPE.itemsize * (sum(map(math.prod, shapes)) + output_elements),
        most_input_sets=2 if flops >= _LONG_CALL_FLOPS else None,
    )


def _inputs(
    shapes: list[Shape], lengths: tuple[int, ...], mask_rows: int, device: str
) -> list[Tensor]:
    inputs = [torch.randn(shape, dtype=DTYPE, device=device) for shape in shapes]
    if lengths:
        ends = torch.tensor(lengths, device=device).view(-1, 1, 1, 1)
        is_live = torch.arange(shapes[1][2], device=device) < ends
        inputs.insert(3, is_live.repeat(1, 1, mask_rows, 1))
    return inputs


def _oracle(causal: bool, masked: bool, backward: bool, *inputs: Tensor) -> Outputs:
    mask, grad = inputs[3].bool() if masked else None, inputs[-1] if backward else None
    return _attention_in_chunks(*inputs[:3], grad, causal=causal, mask=mask)


def sdpa_on(backend: str, *inputs: Any, **options: Any) -> Tensor:
    with sdpa_kernel(SDPA_BACKENDS[backend]):
        return F.scaled_dot_product_attention(*inputs, **options)


def dense(shape: Shape, *, backward: bool) -> list[Case]:
    names = {False: label(shape), True: f"{label(shape)}, causal"}
    cases = (_case(name, shape, shape, causal=c, backward=backward) for c, name in names.items())
    return [replace(case, also_deterministic=backward) for case in cases]


def padded(shape: Shape, *, backward: bool) -> list[Case]:
    """The same lengths, uniform from an eighth to full, as a mask of one row and of every row."""
    batch, _, length, _ = shape
    generator = random.Random(0)
    lengths = tuple(generator.randint(length // 8, length) for _ in range(batch))
    prefix = f"{label(shape)}, {sum(lengths) / (batch * length):.0%} live"
    return [
        _case(f"{prefix}, {form}", shape, shape, backward=backward, lengths=lengths, mask_rows=rows)
        for form, rows in [("(B, 1, 1, S)", 1), ("(B, 1, S, S)", length)]
    ]


def decode(shape: Shape) -> Case:
    batch, cache, heads, key_heads, head_size = shape
    name = f"{batch} x {cache}, {heads}/{key_heads} heads of {head_size}"
    kv_shape = batch, key_heads, cache, head_size
    case = _case(name, (batch, heads, 1, head_size), kv_shape)
    # Reading and writing k moves as much as reading k and v. Its rate is in bytes.
    return replace(case, stream=((1, math.prod(kv_shape)),), flops=0)


def memory(shapes: list[Shape]) -> list[Case]:
    """Each kind of call at each length. The mask hides half of the keys."""
    cases = (
        _case(
            f"{label(shape)}, {'(B, 1, 1, S)' if masked else 'causal'}, {passes}",
            shape,
            shape,
            causal=not masked,
            backward=backward,
            lengths=(shape[2] // 2,) * shape[0] if masked else (),
        )
        for passes, backward in [("fwd", False), ("fwd+bwd", True)]
        for masked in (False, True)
        for shape in shapes
    )
    return [replace(c, peers={}, memory="extra", also_deterministic=bool(c.trained)) for c in cases]

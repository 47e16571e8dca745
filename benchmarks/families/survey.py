"""The share of a model's arithmetic that would land on our kernels. It needs no GPU."""

import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.families.table import Family
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.ops.attention._meaning import Call
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._target import Target

aten = torch.ops.aten


class Survey(NamedTuple):
    """`ops` counts the calls of ours. The outputs are the stock model's and the optimised one's."""

    share: float
    ops: Counter[str]
    stock: Any
    ours: Any
    is_random: bool


class _Arithmetic(TorchDispatchMode):
    """Adds up that of PyTorch's products, convolutions and attention. It cannot see into ours."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.ops: Counter[str] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out, packet = op(*args, **(kwargs or {})), op.overloadpacket
        if op.namespace == "Kernels":
            self.ops[
                op._opname.removeprefix("_").removesuffix("_forward").removesuffix("_gradients")
            ] += 1
        elif packet is aten._scaled_dot_product_flash_attention_for_cpu:
            self.flops += 4 * math.prod(args[0].shape) * args[1].shape[-2]
        elif packet is aten._grouped_mm:
            self.flops += 2 * out.numel() * args[0].shape[-1]
        elif packet in flop_registry:
            self.flops += flop_registry[packet](*args, **(kwargs or {}), out_val=out)
        return out


def _as_on_a_gpu(module: torch.fx.GraphModule, _: Any) -> Any:
    """On the CPU our attention would leave dropout to SDPA, whose work would then count."""
    for node in module.graph.find_nodes(
        op="call_function", target=torch.ops.Kernels.attention.default
    ):
        node.update_arg(Call._fields.index("dropout_p"), 0.0)
    module.recompile()
    return module


def survey(family: Family) -> Survey:
    """Of one forward pass at the tiny size, with the rewrites that a Hopper GPU would get."""
    model, inputs = family.build(tiny=True), family.inputs(True)

    def count() -> tuple[_Arithmetic, Any]:
        with torch.set_grad_enabled(family.trains), _Arithmetic() as counter:
            return counter, model(**inputs)

    state = torch.get_rng_state()
    whole, stock = count()
    is_random = not torch.equal(state, torch.get_rng_state())
    optimize_with(model, Backend(Target.HOPPER, _as_on_a_gpu), fused_loss=family.fuses_loss)
    left, ours = count()
    return Survey(1 - left.flops / whole.flops, left.ops, stock, ours, is_random)

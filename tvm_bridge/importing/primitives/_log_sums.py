"""The recurrence of the CTC loss, as a kernel of loops."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from torch_kernels.ops.loss.ctc import log_sums
from tvm_bridge.importing._emitter import Emitter
from tvm_bridge.loops._inline import inline
from tvm_bridge.loops._kernel import kernel
from tvm_bridge.loops._op import KernelOp


@kernel
def ctc_log_sums(first: Any, skips: Any, emissions: Any, out: Any) -> None:
    rows, batch, states = out.shape
    for n in range(batch):
        for s in range(states):
            out[0, n, s] = first[n, s]
    for t in range(rows - 1):
        for n in range(batch):
            for s in range(states):
                same = out[t, n, s]
                before = out[t, n, s - 1] if s >= 1 else -math.inf
                skipped = out[t, n, s - 2] + skips[n, s] if s >= 2 else -math.inf
                peak = max(same, before, skipped, -1e300)
                total = math.exp(same - peak) + math.exp(before - peak) + math.exp(skipped - peak)
                out[t + 1, n, s] = math.log(total) + peak + emissions[t, n, s]


def _log_sums(emit: Emitter, out: Tensor, *operands: Any) -> Any:
    op = KernelOp(ctc_log_sums, ["first", "skips", "emissions"], ["out"])
    inputs: Any = fx.node.map_arg(emit.node.args, lambda node: node.meta["val"])
    return inline(op, emit.builder, inputs, operands, [out], emit.type_of, emit.report)[0]


PRIMITIVES: dict[Any, Callable[..., Any]] = {log_sums: _log_sums}

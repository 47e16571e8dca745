"""The recurrence of the CTC loss, as a `Scan`."""

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

from torch_kernels._torch_compat import onnx_call_op
from torch_kernels.ops.loss.ctc import log_sums

_STEP = """
step (double[?, ?] sums, double[?, ?] skips, double[?, ?] emissions)
  => (double[?, ?] next, double[?, ?] same_skips, double[?, ?] scanned) {
  never = Constant<value = double {-inf}>()
  lowest = Constant<value = double {-1e300}>()
  shift = Constant<value_ints = [0, 1, 0, -1]>()
  one_before = Pad(sums, shift, never)
  two_before = Pad(one_before, shift, never)
  skipped = Add(two_before, skips)
  peak = Max(sums, one_before, skipped, lowest)
  a = Sub(sums, peak)
  b = Sub(one_before, peak)
  c = Sub(skipped, peak)
  exp_a = Exp(a)
  exp_b = Exp(b)
  exp_c = Exp(c)
  total = Sum(exp_a, exp_b, exp_c)
  log_total = Log(total)
  next = Sum(log_total, peak, emissions)
  same_skips = Identity(skips)
  scanned = Identity(sums)
}
"""


def _scan(first: Any, skips: Any, emissions: Any) -> Any:
    body = ir.serde.deserialize_graph(onnx.parser.parse_graph(_STEP))
    inputs = first, skips, emissions
    return onnx_call_op("Scan", *inputs, _num_outputs=3, body=body, num_scan_inputs=1)[2]


LOG_SUMS_TRANSLATION: dict[Callable[..., Any], Callable[..., Any]] = {log_sums: _scan}

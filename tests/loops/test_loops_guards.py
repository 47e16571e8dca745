"""The conditions that stand in for the host's verdict, against that verdict."""

import itertools
import operator

import numpy as np
import pytest

from tests.support.loop_kernels import define, variant_of
from tvm_bridge import kernel
from tvm_bridge.loops import _expressions
from tvm_bridge.loops._expressions import evaluate, size
from tvm_bridge.loops.analysis._bounds import LIMITS
from tvm_bridge.loops.analysis._guards import when_fast, when_safe

SIZES = [size("x", 0), size("out", 0)]
LENGTHS = (0, 1, 2, 3, 7, 2**16, 2**30, 2**31)


@pytest.mark.parametrize(
    ("statement", "fast_at", "safe_at"),
    [
        ("out[i] = x[i]", (7, 7), (2**31, 7)),
        ("out[i] = x[i - 1]", None, (7, 7)),
        ("out[i] = x[len(x) - 2 * i - 1]", (7, 3), (7, 7)),
        ("out[i] = x[2]", (3, 7), (3, 2**31)),
        ("out[i] = x[i + 1] if i + 1 < len(x) else 0", (0, 7), (1, 2**31)),
        ("out[i] = x[i * len(out)]", (7, 3), (2**16, 7)),
        ("out[i] = i // len(x)", (1, 7), (2**31, 7)),
        ("out[i] = x[min(2 * i, len(x) - 1)] if len(x) else 0", (3, 7), (1, 2**31)),
        ("for j in range(i): out[j] += x[i - j]", (7, 7), (2**31, 7)),
    ],
)
def test_a_guard_implies_the_verdict(statement, fast_at, safe_at, tmp_path, monkeypatch):
    monkeypatch.setitem(_expressions._MEANINGS, "le", operator.le)
    text = f"def f(x, out):\n    for i in range(len(out)):\n        {statement}\n"
    function = kernel(define(tmp_path / "f.py", text))
    contract = variant_of(function, np.zeros(1), np.zeros(1)).contract
    known = {each: each for each in SIZES}
    fast = when_fast(contract, known, [[each] for each in SIZES], LIMITS["cuda"])
    safe = when_safe(contract, known)

    def holds(guard, lengths):
        return evaluate(guard, dict(zip(SIZES, lengths, strict=True)))

    for lengths in itertools.product(LENGTHS, repeat=2):
        verdict = contract.judge(dict(zip(SIZES, lengths, strict=True)), max(lengths), 2**30)
        assert verdict.is_fast or not holds(fast, lengths), lengths
        assert not (verdict.error and holds(safe, lengths)), lengths
    assert fast_at is None or holds(fast, fast_at)
    assert holds(safe, safe_at)

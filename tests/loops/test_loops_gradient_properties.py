"""A generated kernel's gradient is refused, or is what autograd finds in the plain function."""

import os
import random
import re

import pytest
import torch

from tests.support.loop_kernels import define
from tvm_bridge import KernelError, kernel
from tvm_bridge.loops._op_gradient import prepare

# For a longer search: TORCH_KERNELS_SEEDS=500 pytest tests/loops/test_loops_gradient_properties.py
SEEDS = int(os.environ.get("TORCH_KERNELS_SEEDS", "12"))
_SIZE, _TRIES = 12, 20


class Writer:
    """Writes loops of up to three iterations, whose indices stay within `_SIZE`."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def function(self):
        lines = ["def f(x, n, out):", "    s, t = x[0], 0.5 * x[1]"]
        lines += self.block([], ["s", "t"], 1, 3)
        return "\n".join([*lines, "    out[11] += s * t"])

    def index(self, counters):
        a, b = (self.random.choice(counters or ["1", "2"]) for _ in range(2))
        forms = [a, a, f"{a} + {b}", f"{a} + 2", f"2 * {a} + {b}", f"{a} - {b}", f"5 - {a}"]
        return self.random.choice(forms)

    def value(self, counters, names, depth=2):
        if not depth or self.random.random() < 0.3:
            return self.random.choice([f"x[{self.index(counters)}]"] * 3 + names[-2:])
        a, b = (self.value(counters, names, depth - 1) for _ in range(2))
        forms = [f"({a} + {b})", f"({a} - 2 * {b})", f"{a} * {b}", f"{a} / (2 + abs({b}))"]
        forms += [f"math.sin({a})"]
        return self.random.choice([*forms, f"max({a}, {b} + 0.1)", f"({a} if {b} > 0.1 else {b})"])

    def block(self, counters, names, level, count):
        lines, names, pad, choice = [], list(names), "    " * level, self.random.choice
        for _ in range(count):
            value, name = self.value(counters, names), choice(names)
            kind = choice(
                ["for"] * 2 * (3 - len(counters)) + ["if", "new", "name", "name", "store"]
            )
            if kind == "for" and level < 5:
                new = "ijk"[len(counters)]
                lines.append(f"{pad}for {new} in range({choice(['n', '3', '1, 3', *counters])}):")
                lines += self.block([*counters, new], names, level + 1, choice([1, 2, 3]))
            elif kind == "if" and level < 5:
                condition = choice([f"{value} > {name} + 0.1", f"{self.index(counters)} > 1"])
                for head in [f"if {condition}:", "else:"][: choice([1, 2])]:
                    lines += [pad + head, *self.block(counters, names, level + 1, 1)]
            elif kind == "new":
                names.append(f"v{len(names)}")
                lines.append(f"{pad}{names[-1]} = {value}")
            elif kind == "name":
                forms = [f"+= {value}", f"= {value}", f"= min({name}, {value})"]
                lines.append(f"{pad}{name} {choice([*forms, f'= {value} - {name}'])}")
            else:
                operator = choice(["+=", "+=", "-=", "=", "*="])
                lines.append(f"{pad}out[{self.index(counters)}] {operator} {value}")
        return lines


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_gradient_is_right_or_refused(seed, tmp_path, device):
    writer = Writer(seed)
    for attempt in range(_TRIES):
        text = writer.function()
        function = define(tmp_path / f"program{attempt}.py", text)
        op = kernel(function).as_op(f"test_loops::random{seed}_{device}{attempt}", lambda x, n: x)
        x, grad = torch.randn(2, _SIZE, dtype=torch.float64)
        try:
            prepare(op.default.python_kernel, 0, [x, 3], [grad], ["out"])
        except KernelError:
            continue
        print(text)
        # Without `+=`, which would change a tensor in place.
        plain = define(
            tmp_path / "plain.py",
            re.sub(r"(\w+(?:\[.*?\])?) ([-+*])= (.*)", r"\1 = \1 \2 (\3)", text),
        )
        plain.__globals__["math"] = torch
        for n in 0, 3:
            out = [0.0] * _SIZE
            plain(x.requires_grad_(), n, out)
            (wanted,) = torch.autograd.grad(sum(a * b for a, b in zip(out, grad, strict=True)), x)
            (found,) = torch.autograd.grad(op(x.to(device), n), x, grad.to(device))
            torch.testing.assert_close(found, wanted)
        return
    pytest.fail(f"all of {_TRIES} kernels were refused")

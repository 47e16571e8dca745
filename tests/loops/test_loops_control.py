"""Loops that end early or repeat, and what is said of those that stay serial."""

import warnings

import numpy as np
import pytest
import torch

import tvm_bridge
from examples import python_kernels as examples
from tests.support.loop_kernels import (
    HOPPER,
    assert_as_python,
    define,
    nests_of,
    raises_at,
    run_on,
    simulated_gpu,
    variant_of,
    warnings_of,
)
from torch_kernels.benchmark import Roofline
from tvm_bridge import KernelError, kernel, optimize_hint
from tvm_bridge.loops._inline import choose_forms
from tvm_bridge.loops._op import is_overwritten
from tvm_bridge.runtime._targets import resolve_target

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on one (thread|block) of a GPU")


@kernel
def searches(x, out):
    for i in range(len(x)):
        for j in range(x.shape[1]):
            if x[i, j] < 0:
                continue
            if x[i, j] > 7:
                found = j
                break
            out[i, 0] += x[i, j]
        else:
            found = -1
        out[i, 1] = found
        value, steps = abs(x[i, 0]), 0
        while value > 1:
            value = value // 2 if value % 2 == 0 else 3 * value + 1
            steps += 1
            if steps > 8:
                break
        else:
            if steps == 0:
                continue
            steps = -steps
        while True:
            last = steps
            steps //= 2
            if steps == last or steps == 2:
                break
        out[i, 2] = last


def test_rows_that_end_early_stay_parallel(device):
    args = np.random.default_rng(0).integers(-9, 10, (300, 6)), np.zeros((300, 3), np.int64)
    assert_as_python(searches, *args, device=device)
    assert nests_of(searches, *args) == ["i"]


@kernel
def first_above(x, limit, tries, out):
    if limit < 0:
        return
    for _ in range(tries):
        for i in range(tries):
            out[0] = i
            if x[i] > limit:
                return
    out[1] = 1


def test_a_jump_stops_the_work_and_its_index_checks(device):
    x, out = np.arange(5.0), np.zeros(2)
    for limit, tries in (-1, 3), (2, 2**62), (9, 3):
        assert_as_python(first_above, x, limit, tries, out, device=device)
    with raises_at(IndexError, first_above.function, "x[i]", "index 5 is out of bounds"):
        run_on(device, first_above, x, 9, 6, out)


def test_the_host_knows_what_a_continue_rules_out(device):
    @kernel
    def shift(x, by, out):
        for i in range(len(out)):
            if i + by < 0 or i + by >= len(x):
                continue
            for j in range(out.shape[1]):
                out[i, j] = x[i + by, j]

    args = np.arange(8.0).reshape(4, 2), -2, np.zeros((9, 2))
    assert_as_python(shift, *args, device=device)
    assert nests_of(shift, *args) == ["i j"]
    verdict = variant_of(shift, *args).judge(device)([(4, 2), -2, (9, 2)])
    assert (verdict.is_fast, verdict.may_fail) == (True, False)


@kernel
def wait_for(x, places, wanted, out):
    for i in range(len(out)):
        step, j = x[places[i]], 0
        while x[j] != wanted:
            j += step
        out[i] = j


def test_an_error_ends_a_while_loop_as_in_python(device):
    x, out = np.arange(1, 6), np.zeros(2, np.int64)
    assert_as_python(wait_for, x, np.array([0, 1]), 5, out, device=device)
    with raises_at(IndexError, wait_for.function, "while", "out of bounds"):
        run_on(device, wait_for, x, np.array([0, 1]), 9, out)
    with raises_at(IndexError, wait_for.function, "places[i]", "index 7 is out of bounds"):
        run_on(device, wait_for, x, np.array([0, 7]), 5, out)


@kernel
def halve(x, rounds):
    while x[0] > 1:
        for i in range(len(x)):
            x[i] /= 2
        rounds[0] += 1
    for _ in range(len(x)):
        if x[-1] > 5000:
            break
        for i in range(len(x)):
            x[i] += i


def test_parallel_nests_in_loops_that_end_early(device):
    args = np.arange(1500.0) + 40, np.zeros(1)
    assert nests_of(halve, *args) == ["i", "i"]
    assert_as_python(halve, *args, device=device)
    if device == "cpu":
        assert_as_python(halve, *args, run=simulated_gpu(halve, *args, backwards=True))


def test_sums_are_wide_unless_they_end_their_loop(device):
    @kernel
    def sums(x, out):
        i, total = 0, 0.0
        while i < len(x) and x[i] > 0:
            total += x[i]
            i += 1
        out[0] = total
        for i in range(len(x)):
            if x[i] < 0:
                break
            out[1] += x[i]
        time = 0.0
        while time < 1:
            time += 0.1
            out[2] += 1

    x = np.full(100_000, 0.1, np.float32)
    x[-10] = -1
    _, out = run_on(device, sums, x, np.zeros(3, np.float32))
    np.testing.assert_allclose(out, [9999, 9999, 11], rtol=2e-7)


@kernel
def prefix(x, out):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            out[i, j] = x[i, j]
            while out[i, j] > 2:
                out[i, j] /= 2
            if x[i, j] < 0:
                break


class Prefix(torch.nn.Module):
    op = prefix.as_op("test_loops::prefix", lambda x: x)

    def forward(self, x):
        return self.op(x) + 1


def test_as_an_op_and_in_a_model(device):
    x = torch.tensor([[12.0, -1, 5], [1, 3, 8]], device=device)
    assert not is_overwritten(variant_of(prefix, x, x.clone()), "out", [(2, 3), (2, 3)])
    compiled = tvm_bridge.compile(Prefix(), x, "llvm" if device == "cpu" else "cuda")
    for run in Prefix(), compiled, compiled:
        assert run(x).tolist() == [[2.5, 0, 1], [2, 2.5, 3]]


def test_tuning_refuses_it_and_a_profile_is_an_estimate():
    @kernel
    def leading_sum(x, out):
        for i in range(len(x)):
            for j in range(x.shape[1]):
                if x[i, j] < 0:
                    break
                out[i] += x[i, j]

    args = torch.ones(4, 8), torch.zeros(4)
    with pytest.raises(KernelError, match="not one sum"):
        leading_sum.tune(*args)
    found = leading_sum.profile(*args, roofline=Roofline(1e12, 1e9))
    assert (found.flops, found.is_exact) == (32, False)


SERIAL = """
def f(x, out):
    total = 0.0
    for i in range(len(x)):
        for j in range(len(x)):
            total = total / 2 + x[j]
    for i in range(3):
        total += x[i]
    for i in range(len(x)):
        out[int(x[i])] = total
    while out[0] > 1:
        for i in range(len(x)):
            out[i] /= 2
    for t in range(len(x)):
        for i in range(len(x)):
            out[i] += x[t] * out[i]
        for i in range(len(x)):
            x[i] = out[0]
    while total > 1:
        total /= 2
    out[0] = total
"""


def test_a_serial_loop_warns_once_with_its_line_and_reason(tmp_path):
    path, x = tmp_path / "f.py", np.ones(3)
    function = define(path, SERIAL)
    compiled = kernel(function)
    assert not warnings_of(compiled, x, x.copy(), target="llvm")
    assert not warnings_of(optimize_hint({"parallel": False})(compiled), x, x.copy())
    expected = {
        5: "thread of a GPU, as it carries total from one iteration to the next",
        10: "thread of a GPU, as it may store to an element of out",
        12: "block of a GPU, as it decides in each iteration",
    }
    found = warnings_of(compiled, x, x.copy())
    for message, (line, reason) in zip(found, expected.items(), strict=True):
        assert message.startswith(f"{path}:{line}: this loop of f runs on one {reason}")
    assert not warnings_of(compiled, x, x.astype(np.float32))


def test_inner_loops_do_not_warn():
    image = np.ones((1, 1, 3, 3))
    assert not warnings_of(examples.depthwise_forward, image, image[0].copy(), image.copy())
    assert not warnings_of(prefix, image[0, 0], np.ones((3, 3)))


def test_an_inlined_kernel_warns_only_for_a_gpu(tmp_path, monkeypatch):
    text = "def f(x, out):\n    for i in range(len(x)):\n        out[0] += x[i] * out[0]"
    op = kernel(define(tmp_path / "f.py", text)).as_op("test_loops::serial", lambda x: x[:1])

    class Total(torch.nn.Module):
        def forward(self, x):
            return op(x)

    modules = []

    def keeping_a_copy(mod, target):
        modules.append(mod.clone())
        choose_forms(mod, target)

    monkeypatch.setattr("tvm_bridge.importing._lowering.choose_forms", keeping_a_copy)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*of a GPU")
        tvm_bridge.compile(Total(), torch.ones(5), "llvm")
    with pytest.warns(UserWarning, match="f.py:3: this loop of f runs on one thread"):
        choose_forms(modules[0], resolve_target(HOPPER))

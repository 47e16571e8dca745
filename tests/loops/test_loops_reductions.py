"""Reductions and scans: their values under every schedule, and that they leave no loop serial."""

import math

import numpy as np
import pytest
import torch

from examples import python_kernels as examples
from tests.support.loop_kernels import (
    HOPPER,
    ON_EVERY_SCHEDULE,
    assert_exact,
    assert_within_ulps,
    from_lines,
    runner,
    variant_of,
    warnings_of,
    whole_numbers,
)
from tvm_bridge import kernel, optimize_hint
from tvm_bridge.loops._statements import Barrier, Launch, atomics_in, contains, walk

EACH = "for i in range(len(x)):| "
# None, less than a vector, less than a block, one part, and several with a ragged end.
LENGTHS = 0, 3, 300, 5001, 40_003
WHOLE = {
    "a sum": f"{EACH}out[0] += x[i]",
    "sums from an integer": f"s = q = 0|{EACH}s -= x[i]| q = x[i] * x[i] + q|out[0], out[1] = s, q",
    "a count": f"n = 0|{EACH}if x[i] > 0: n += 1|out[0] = n",
    "a product": f"p = 3.0|{EACH}p *= -1.0 if x[i] > 0 else 1.0|out[0] = p",
    "extrema": f"{EACH}out[0] = max(out[0], x[i])| if x[i] < out[1]: out[1] = x[i]",
    "the first maximum": f"m, k = -9.0, -1|{EACH}if x[i] > m: m, k = x[i], i|out[0], out[1] = m, k",
    "the last minimum": f"{EACH}if i % 3 and x[i] <= out[0]:|  out[0] = x[i]|  out[1] = i",
    "no better value": f"m, k = 4.0, -1|{EACH}if m < x[i]: m, k = x[i], i|out[0] = k",
    "the last match": f"k = -1|{EACH}if x[i] == 2: k = i|out[0] = k",
    "flags": f"a = b = True|{EACH}if x[i] > 3: a = False| b &= x[i] < 9|out[0], out[1] = a, b",
    "an unchanged flag": f"a = out[0] > 0|{EACH}a = a| out[0] += x[i]|out[1] = a",
    "bits": f"h = 0|{EACH}h ^= int(x[i]) * i|out[0] = h",
    "differences": "for i in range(1, len(x)):| out[0] += abs(x[i] - x[i - 1])",
    "two passes": f"m = 0.0|{EACH}m = max(m, x[i])|{EACH}x[i] -= m| out[0] += x[i]",
    "prefix sums": f"s = 1.0|{EACH}s += x[i]| x[i] = s|out[0] = s",
    "exclusive sums": f"s = 0|{EACH}v = int(x[i])| x[i] = s| s += v",
    "through the output": "for i in range(1, len(x)):| x[i] += x[i - 1]",
    "backwards": "for i in range(len(x) - 2, -1, -1):| x[i] = max(x[i + 1], x[i] - i)",
    "with a first case": f"{EACH}x[i] = x[i] if i == 0 else x[i - 1] + x[i]",
    "a running argmax": f"m, k = -9.0, 0|{EACH}if x[i] >= m: m, k = x[i], i| x[i] = k",
}

ROWS, ROW = "for i in range(len(x)):| ", "for j in range(x.shape[1]):|  "
# A thread, a warp, a block and several blocks for a row, and several threads for a column.
SHAPES = (
    (0, 70),
    (3, 0),
    (40, 9),
    (7, 301),
    (3, 2100),
    (2, 3100),
    (2, 12_301),
    (2, 33_001),
    (600, 70),
)
BY_ROWS = {
    "row sums": f"{ROWS}{ROW}out[i, 0] += x[i, j]",
    "column sums": f"{ROWS}{ROW}out[0, j] += x[i, j]",
    "everything": f"m = -9.0|{ROWS}{ROW}if x[i, j] > m:|   m = x[i, j]|   out[0, 0] = i + 9 * j",
    "a sum of rows' results": f"{ROWS}m = 0.0| {ROW}m = max(m, x[i, j])| out[0, 0] += m * i",
    "three passes": f"{ROWS}m = s = 0.0| {ROW}m = max(m, x[i, j])| {ROW}out[i, j] = x[i, j] - m|"
    f"  s += out[i, j]| {ROW}out[i, j] += s",
    "columns, twice": "for j in range(x.shape[1]):| s = 0.0| for i in range(len(x)): s += x[i, j]|"
    " for i in range(len(x)): out[i, j] = x[i, j] - s",
    "a store between passes": f"{ROWS}{ROW}out[i, 0] += x[i, j]| x[i, 0] = out[i, 0]| "
    f"for j in range(1, x.shape[1]): out[i, j] = x[i, j] + x[i, 0]",
    "triangles": f"{ROWS}for j in range(min(i, x.shape[1])): out[i, 0] += x[i, j]",
    "prefix sums": f"{ROWS}s = 0.0| {ROW}s += x[i, j]|  out[i, j] = s",
    "down the columns": f"for i in range(1, len(x)):| {ROW}x[i, j] += x[i - 1, j]",
    "one prefix sum": f"s = 0.0|{ROWS}{ROW}s += x[i, j]|  out[i, j] = s",
}


@ON_EVERY_SCHEDULE
@pytest.mark.parametrize("name", WHOLE)
def test_over_a_whole_tensor(name, schedule, tmp_path):
    compiled = from_lines(WHOLE[name], "x, out", tmp_path)
    calls = [(whole_numbers(n), np.float32([1, 2])) for n in LENGTHS]
    assert not warnings_of(compiled, *calls[0])
    assert_exact(schedule, compiled, calls)


@ON_EVERY_SCHEDULE
@pytest.mark.parametrize("name", BY_ROWS)
def test_by_rows_and_columns(name, schedule, tmp_path):
    compiled = from_lines(BY_ROWS[name], "x, out", tmp_path)
    shapes = [each for each in SHAPES if each[1] or "between" not in name]
    calls = [(whole_numbers(*x), np.ones((x[0] + 1, x[1] + 1), np.float32)) for x in shapes]
    assert not warnings_of(compiled, *calls[0])
    assert_exact(schedule, compiled, calls)


@ON_EVERY_SCHEDULE
@pytest.mark.parametrize("name", ["extrema", "the first maximum", "the last minimum"])
def test_nans_and_infinities_are_chosen_as_in_python(name, schedule, tmp_path):
    x = whole_numbers(40_003)
    x[::7], x[20_000], x[30_001] = np.nan, np.inf, -np.inf
    inputs = x, np.full(999, np.nan, "f4"), np.full(999, np.inf, "f4"), np.full(999, -np.inf, "f4")
    starts = np.float32([np.inf, 2]), np.float32([np.nan, np.nan])
    calls = [(each, start) for each in inputs for start in starts]
    assert_exact(schedule, from_lines(WHOLE[name], "x, out", tmp_path), calls)


@pytest.mark.parametrize(
    "text",
    [
        f"m = 0.0|{EACH}m = max(x[i], m)|out[0] = m",  # It forgets all before a NaN.
        f"{EACH}out[0] += x[i] * (out[0] < 9)",
        f"{EACH}out[0] = x[i] - out[0]",
        f"m = 0.0|{EACH}c = 0| if x[i] > m: m, c = x[i], 1| x[i] = c",
        f"{EACH}out[0] += x[i]| out[0] = max(out[0], 0)",
        f"{EACH}if x[i] > out[0]:|  out[1] = out[0]|  out[0] = x[i]",
        f"{EACH}out[0] += x[i]| out[1] += out[0]",
    ],
)
def test_what_only_looks_like_a_reduction_stays_in_order(text, tmp_path):
    compiled, x = from_lines(text, "x, out", tmp_path), whole_numbers(3000)
    x[2000:2001] = np.nan if "max(x" in text else 0
    assert "runs on one thread" in warnings_of(compiled, x, x[:2].copy())[0]
    assert_exact("simulated", compiled, [(x, np.zeros(2, np.float32))])


@ON_EVERY_SCHEDULE
def test_a_product_stays_in_range_if_the_running_one_does(schedule, tmp_path):
    compiled = from_lines(f"{EACH}out[0] *= x[i]", "x, out", tmp_path)
    for dtype in np.float32, np.float64:
        x = np.tile(np.repeat(dtype([2**14, 2**-14]), 8), 40_000 // 16)
        after_zero, infinite = (dtype([0, *[10] * 40_000, last]) for last in (1, np.inf))
        assert_exact(schedule, compiled, [(y, dtype([3])) for y in (x, after_zero, infinite)])


@ON_EVERY_SCHEDULE
@pytest.mark.parametrize(("dtype", "ulps"), [("f2", 0.51), ("f4", 4), ("f8", 4)])
def test_long_sums_are_accurate_and_repeat(dtype, ulps, schedule):
    x = np.random.default_rng(0).random((1, 100_003)).astype(dtype)
    args = x[0], np.zeros(1, dtype)
    assert_within_ulps(runner(schedule, examples.total, *args)(*args)[1], math.fsum(x[0]), ulps)
    run = runner(schedule, examples.prefix_sums, x, x.copy())
    first, second = (run(x, x.copy())[1] for _ in range(2))
    assert_within_ulps(first, x.astype(np.longdouble).cumsum().astype("f8"), ulps)
    assert first.tobytes() == second.tobytes()


@ON_EVERY_SCHEDULE
def test_softmax(schedule):
    run = runner(schedule, examples.softmax, whole_numbers(1, 1), whole_numbers(1, 1))
    for shape in SHAPES:
        x = 20 * torch.randn(shape)
        x[:, 1::3] = -math.inf
        found = torch.from_numpy(run(x.numpy(), x.numpy().copy())[1])
        torch.testing.assert_close(found, x.softmax(1), rtol=2e-6, atol=1e-37)


@ON_EVERY_SCHEDULE
def test_reductions_within_a_loop_that_stays_in_order(schedule, tmp_path):
    text = f"m = 9.0|while m > 1:| m = 0.0| {EACH} m = max(m, x[i])| out[0] += m| {EACH} x[i] //= 2"
    calls = [(whole_numbers(n, most=40), np.float32([0])) for n in LENGTHS]
    assert_exact(schedule, from_lines(text, "x, out", tmp_path), calls)


@ON_EVERY_SCHEDULE
def test_indices_that_the_kernel_checks(schedule, tmp_path):
    text = f"s = 0.0|{EACH}s += x[i - 1] * x[k[i]]| out[i - 2] = s"
    compiled, x, k = from_lines(text, "x, k, out", tmp_path), whole_numbers(9001), np.arange(9001)
    assert_exact(schedule, compiled, [(x, -k, x.copy())])
    compiled = from_lines(f"{EACH}out[0] += x[i - 1] * x[k[i]]", "x, k, out", tmp_path)
    assert_exact(schedule, compiled, [(x, -k, x.copy())])
    with pytest.raises(IndexError, match="index 9001 is out of bounds"):
        runner(schedule, compiled, x, k, x.copy())(x, k + 1, x.copy())


@ON_EVERY_SCHEDULE
def test_a_choice_checks_again_an_index_that_has_changed(schedule, tmp_path):
    text = (
        f"m = w = -9.0|{EACH}j = k[i]| v = x[j]| if i: j += 500| if v > m: m, w = v, x[j]|x[0] = w"
    )
    args = np.arange(200.0), np.arange(200)
    with pytest.raises(IndexError):
        runner(schedule, from_lines(text, "x, k", tmp_path), *args)(*args)


@ON_EVERY_SCHEDULE
def test_an_error_ends_a_while_loop_within_prefix_sums(schedule, tmp_path):
    text = f"s = 0|{EACH}j = i| while x[j] == 0: j += 1| s += j| out[i] = s"
    args = np.zeros(99), np.zeros(99)
    with pytest.raises(IndexError):
        runner(schedule, from_lines(text, "x, out", tmp_path), *args)(*args)


@ON_EVERY_SCHEDULE
def test_more_iterations_than_an_index_can_count_from_a_tensor(schedule, tmp_path):
    compiled = from_lines("m = 0|for i in range(k[0]): m = max(m, i)|k[0] = m", "k", tmp_path)
    k = np.array([2**31 + 5000])
    assert runner(schedule, compiled, k)(k)[0] == k - 1


def test_a_sum_in_an_element_needs_no_atomics_beside_a_parallel_loop(tmp_path):
    text = f"{ROWS}m = 0.0| {ROW}m = max(m, x[i, j])| {ROW}out[i, j] = x[i, j] - m| z[0] += m"
    compiled = from_lines(text, "x, out, z", tmp_path)
    x = whole_numbers(9, 70)
    assert not atomics_in(launches_of(compiled, x, x.copy(), x[0].copy()))
    assert_exact("simulated", compiled, [(x, x.copy(), x[0].copy())])


def launches_of(compiled, *args):
    body = variant_of(compiled, *args).scheduled("cuda", is_fast=True).body
    return [each for each in walk(body) if isinstance(each, Launch)]


def test_a_row_of_several_passes_gets_a_team_unless_a_hint_says_otherwise():
    args = whole_numbers(1, 1), whole_numbers(1, 1)
    teams = [x for x in launches_of(examples.softmax, *args) if contains(x.body, Barrier)]
    assert {each.threads for each in teams} == {128, 256, 512}
    assert "float4" in examples.softmax.source(*args, target=HOPPER)
    for hints in {"tile": (64,)}, {"parallel": ["i"]}, {"parallel": False}:
        assert not contains(launches_of(optimize_hint(hints)(examples.softmax), *args), Barrier)


def test_the_cpu_has_threads_and_vectors_for_a_sum_and_for_exp():
    x = whole_numbers(1, 1)
    for source in examples.total.source(x[0], x[0].copy()), examples.softmax.source(x, x.copy()):
        assert "TVMBackendParallelLaunch" in source
        assert "fadd <" in source
        assert "expf" not in source


@kernel
def exponential(x, out):
    for i in range(len(x)):
        out[i] = math.exp(x[i])


def test_the_cpu_uses_whole_registers_and_asks_for_the_next_row():
    x, target = (
        whole_numbers(1, 1),
        {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "sapphirerapids"},
    )
    source = examples.softmax.source(x, x.copy(), target=target)
    assert "llvm.fmuladd.v16f32" in source
    assert "llvm.prefetch" in source


def test_the_cpus_exp_is_within_a_unit_in_the_last_place():
    special = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0, 1e-40, 3e38, -3e38, 88.72, 89])
    x = torch.cat([torch.linspace(-110, 95, 1_000_003), torch.randn(100_000), special])
    exponential(x, out := torch.empty_like(x))
    exact = x.double().exp()
    torch.testing.assert_close(out, exact.float(), rtol=2**-23, atol=2**-149, equal_nan=True)


@pytest.mark.gpu
def test_more_iterations_than_an_index_can_count(tmp_path):
    text = f"{EACH}for j in range(len(x)):|  out[0] += x[i] + x[j]"
    x, out = torch.ones(70_000, dtype=torch.int64, device="cuda"), torch.tensor([0], device="cuda")
    from_lines(text, "x, out", tmp_path)(x, out)
    assert out == 2 * len(x) ** 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1, 2**24 + 5), (70_001, 100), (3000, 4096), (300_000, 5), (5_000_001, 9)]
)
def test_the_examples_at_full_size(shape):
    x, out = (torch.randint(-4, 5, shape, device="cuda").float() for _ in range(2))
    examples.prefix_sums(x, out)
    assert out.equal(x.cumsum(1))
    examples.softmax(x, out)
    torch.testing.assert_close(out, x.double().softmax(1).float(), rtol=2e-6, atol=0)
    graph, where = torch.cuda.CUDAGraph(), torch.tensor([0], device="cuda")
    examples.argmax(x.view(-1), where)
    with torch.cuda.graph(graph):
        examples.argmax(x.view(-1), where)
    x[-1, 3:] = 5
    graph.replay()
    assert where == x.numel() - shape[1] + 3

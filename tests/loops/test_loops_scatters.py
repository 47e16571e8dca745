"""Scatters: atomics, copies in shared memory, and the form that repeats bit for bit."""

import functools
import math

import numpy as np
import pytest
import torch

import tvm_bridge
from benchmarks.harness.case import deterministically
from examples import python_kernels as examples
from tests.support.loop_kernels import (
    HOPPER,
    ON_EVERY_SCHEDULE,
    assert_exact,
    assert_within_ulps,
    from_lines,
    in_python,
    runner,
    warnings_of,
    whole_numbers,
)

EACH = "for i in range(len(x)):| "
FORMS = {
    "add": f"{EACH}out[k[i]] -= x[i]",
    "count": f"{EACH}if x[i] > 0: out[k[i]] += 2",
    "max": f"{EACH}out[k[i]] = max(out[k[i]], x[i])",
    "min": f"{EACH}if x[i] < out[k[i]]: out[k[i]] = x[i]",
}
# Terms and elements: none, a copy in shared memory, few terms for each, and many.
SIZES = (0, 5), (9001, 100), (9001, 7000), (9001, 2)


def places(count, size):
    return np.random.default_rng(0).integers(-size, size, count)


@ON_EVERY_SCHEDULE
@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        *((form, dtype) for form in FORMS for dtype in ("f4", "i4")),
        *(("add", dtype) for dtype in ("f8", "i8", "i2")),
        *(("max", dtype) for dtype in ("f2", "f8", "i1")),
    ],
)
def test_forms_and_dtypes(form, dtype, schedule, tmp_path):
    compiled = from_lines(FORMS[form], "x, k, out", tmp_path)
    calls = [
        (whole_numbers(n, most=9).astype(dtype), places(n, m), whole_numbers(m).astype(dtype))
        for n, m in SIZES
    ]
    assert not warnings_of(compiled, *calls[0])
    assert_exact(schedule, compiled, calls)


ROW, STEPS = "for j in range(x.shape[1]):|  ", "for t in range(len(k) // 500):| "


@ON_EVERY_SCHEDULE
@pytest.mark.parametrize(
    "text",
    [
        f"{EACH}{ROW}out[k[i], j] += x[i, j]",
        f"{EACH}row = k[i]| if row >= 0:|  {ROW} out[row, j] += x[i, j]",
        f"{EACH}{ROW}out[i % 7, int(x[i, j])] += 1",
        f"s = 0.0|{EACH}{ROW}out[k[i], j] += 1|  s += x[i, j]|out[0, 0] = s",
        f"{STEPS}{EACH} out[k[i], 0] += x[i, t]| out[0, 1] += out[0, 0]",
        f"{STEPS}{EACH} out[k[i], t] += x[i, t]| {EACH} x[i, 2] = out[0, t]",
        f"{EACH}s = 0.0| {ROW}s += x[i, j]| {ROW}out[0, j] += s * x[i, j]",
    ],
    ids=["rows", "some rows", "bins", "with a sum", "on a block", "from the host", "a weight"],
)
def test_scatters_of_rows(text, schedule, tmp_path):
    compiled, x = from_lines(text, "x, k, out", tmp_path), whole_numbers(1001, 70)
    indices = (places(len(x), 90), 90), (places(len(x), 1), 90), (places(len(x), 7), 7)
    assert_exact(schedule, compiled, [(x, k, whole_numbers(m, 70)) for k, m in indices])


@ON_EVERY_SCHEDULE
def test_nans_are_kept_and_not_taken_by_a_maximum(schedule, tmp_path):
    x, out = whole_numbers(999), np.float32([np.nan, 0, -np.inf, np.inf])
    x[::2] = np.nan
    compiled = from_lines(FORMS["max"], "x, k, out", tmp_path)
    assert_exact(schedule, compiled, [(x, places(999, 4), y) for y in (out, np.tile(out, 2000))])


@ON_EVERY_SCHEDULE
@pytest.mark.parametrize("size", [3, 10_000])
def test_an_index_out_of_bounds_is_skipped_and_reported(size, schedule):
    k, counts = places(5000, size), np.zeros(size, np.int64)
    k[4000] = size
    with pytest.raises(IndexError, match=f"index {size} is out of bounds for dimension 0"):
        runner(schedule, examples.histogram, k, counts)(k, counts)


@ON_EVERY_SCHEDULE
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_crowded_element_of_a_large_tensor_keeps_its_digits(is_deterministic, schedule):
    args = np.full((200_000, 2), 0.1, "f4"), np.full(200_000, 77), np.zeros((50_000, 2), "f4")
    run = runner(schedule, examples.segment_sums, *args)
    out = (deterministically(run, *args) if is_deterministic else run(*args))[2]
    assert_within_ulps(out[77], 200_000 * float(args[0][0, 0]), 0.51)


@ON_EVERY_SCHEDULE
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("size", [40, 4000])
def test_in_deterministic_mode_no_order_of_single_terms_changes_a_bit(
    size, dtype, schedule, tmp_path
):
    x, k = special_terms(size, dtype)
    args = x[:, 0].copy(), k, np.zeros(size, dtype)
    run = runner(schedule, from_lines(f"{EACH}out[k[i]] += x[i]", "x, k, out", tmp_path), *args)
    orders = ..., np.random.default_rng(0).permutation(len(x))
    first, second = (deterministically(run, x[y, 0].copy(), k[y], args[2])[2] for y in orders)
    assert_special_sums(first, x[:, 0], k)
    if schedule != "cpu":  # That keeps the loop's order.
        np.testing.assert_array_equal(first, second)


def special_terms(size, dtype):
    random = np.random.default_rng(0)
    x = random.standard_normal((20_000, 2)) * np.exp(random.standard_normal((20_000, 1)))
    k, tiny = random.integers(8, size, len(x)), np.finfo(dtype).smallest_subnormal
    k[:9] = 0, 0, 1, 1, 2, 2, 3, 3, 4
    x[:9, 0] = np.inf, 1, np.inf, -np.inf, np.nan, 1, tiny, tiny, -np.inf
    return x.astype(dtype), k


def assert_special_sums(found, x, k):
    tiny = np.finfo(x.dtype).smallest_subnormal
    np.testing.assert_array_equal(found[:5], [np.inf, np.nan, np.nan, 2 * tiny, -np.inf])
    assert_within_ulps(found[8:40], [math.fsum(x[k == i]) for i in range(8, 40)], 1)


def in_deterministic_mode(schedule, kernel, *args):
    return functools.partial(deterministically, runner(schedule, kernel, *args))


@ON_EVERY_SCHEDULE
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_in_deterministic_mode_rows_repeat(dtype, schedule):
    for size in 40, 4000:
        args = *special_terms(size, dtype), np.zeros((size, 2), dtype)
        run = in_deterministic_mode(schedule, examples.segment_sums, *args)
        first, second = run(*args)[2], run(*args)[2]
        assert_special_sums(first[:, 0], args[0][:, 0], args[1])
        np.testing.assert_array_equal(first, second)


@ON_EVERY_SCHEDULE
def test_in_deterministic_mode_rows_are_added_in_the_loops_order(schedule):
    """In float64, the ones before the large term are lost, and those after its opposite stay."""
    x = np.repeat(np.float32([1, 2**60, -(2**60), 3]), 300)[:, None].repeat(2, 1)
    args = x, np.tile(np.arange(300), 4), np.zeros((300, 2), "f4")
    assert (in_deterministic_mode(schedule, examples.segment_sums, *args)(*args)[2] == 3).all()


@ON_EVERY_SCHEDULE
@pytest.mark.parametrize(
    ("text", "is_sorted"),
    [
        (f"{EACH}{ROW}out[k[i], j] += x[i, j]", True),
        (f"{EACH}row = k[i]| if row >= 0:|  {ROW} out[row, j] -= 2 * x[i, j]", True),
        (f"s = k[0]|{EACH}for t in range(40):|  {ROW} out[k[i - t], j] += s * x[t, j]", True),
        (f"if len(k) > 2:| for i in range(len(x)):|  {ROW} out[k[i], j] += 1", True),
        (f"if k[0] < 99:| for i in range(len(x)):|  {ROW} out[k[i], j] += 1", False),
        (f"{EACH}s = 0.0| {ROW}s += x[i, j]|  out[k[i], j] += s", False),
        (f"{EACH}{ROW}if x[i, j] > 0: out[k[i], j] += 1", False),
        (f"{EACH}{ROW}out[k[i], j] += x[i, j]|  x[i, j] = 0", False),
    ],
    ids=["rows", "some", "two loops", "by size", "by value", "a total", "some columns", "clears"],
)
def test_which_scatters_are_sorted(text, is_sorted, schedule, tmp_path):
    compiled, x = from_lines(text, "x, k, out", tmp_path), whole_numbers(301, 5)
    calls = [(x, places(len(x), n), whole_numbers(m, 5)) for n, m in ((1, 1), (3, 16), (300, 300))]
    assert ("foreign" in compiled.source(*calls[0], target=HOPPER, tir=True)) == is_sorted
    run = in_deterministic_mode(schedule, compiled, *calls[0])
    for args in *calls, (x[:, :0], *calls[0][1:]):
        np.testing.assert_array_equal(run(*args)[2], in_python(compiled.function, *args)[2])


@ON_EVERY_SCHEDULE
def test_sorting_more_rows_than_a_chunk_has(schedule):
    x, k = whole_numbers(2**20 + 77, 1), places(2**20 + 77, 3)
    args = x, k, np.zeros((3, 1), "f4")
    found = in_deterministic_mode(schedule, examples.segment_sums, *args)(*args)[2]
    np.testing.assert_array_equal(found[:, 0], np.bincount(k % 3, x[:, 0]))


@ON_EVERY_SCHEDULE
@pytest.mark.parametrize(("row", "width"), [(50, 4), (-51, 4), (0, 3)])
def test_a_sorted_scatter_reports_an_index_out_of_bounds(row, width, schedule):
    args = whole_numbers(99, 4), places(99, 50), whole_numbers(50, width)
    args[1][70] = row
    with pytest.raises(IndexError, match="out of bounds"):
        in_deterministic_mode(schedule, examples.segment_sums, *args)(*args)


@ON_EVERY_SCHEDULE
def test_a_sorted_scatter_checks_the_indices_around_an_empty_loop(schedule, tmp_path):
    text = f"{EACH}{ROW}s = z[z[j]]|  for t in range(out.shape[2]): out[k[i], j, t] += s"
    args = whole_numbers(99, 3), places(99, 7), whole_numbers(7, 3, 0), np.array([0, 1, 2])
    run = in_deterministic_mode(schedule, from_lines(text, "x, k, out, z", tmp_path), *args)
    run(*args)
    with pytest.raises(IndexError, match="out of bounds"):
        run(*args[:3], np.array([0, 1, 9]))


@ON_EVERY_SCHEDULE
def test_one_term_in_each_of_many_steps_keeps_its_digits(schedule, tmp_path):
    text = f"for t in range(n):| {EACH} out[k[i]] += x[i]| for i in range(len(z)): z[i] = out[i]"
    compiled, x = from_lines(text, "x, k, out, z, n", tmp_path), np.full(40, 0.1, "f4")
    # Into the larger tensor, so few terms go in order.
    calls = [(x, np.arange(40), np.zeros(m, "f4"), x.copy(), 500) for m in (40, 30_000)]
    assert not warnings_of(compiled, *calls[0])
    run = runner(schedule, compiled, *calls[0])
    for args in calls:
        assert_within_ulps(run(*args)[2][:40], 500 * float(x[0]), 0.51)


@ON_EVERY_SCHEDULE
def test_counting_the_terms_of_one_column_raises_no_error(schedule, tmp_path):
    text = f"{EACH}n = 0| {ROW}out[k[i], j] += x[i, j]|  n += int(x[i, j])| z[i] = 900 // n"
    x, k = np.tile(np.arange(70, dtype="f4"), (99, 1)), places(99, 50)
    compiled = from_lines(text, "x, k, out, z", tmp_path)
    assert_exact(schedule, compiled, [(x, k, whole_numbers(50, 70), k.copy())])


@ON_EVERY_SCHEDULE
def test_a_scatter_beside_a_wide_sum_in_the_hosts_loops(schedule, tmp_path):
    text = (
        "for t in range(n):| if t % 2:|  s = z[0]|  for i in range(len(z)): z[i] += 1|"
        " else: s = z[1]| for u in range(n):|  if n > 2:|"
        "   for q in range(int(z[2]) % 3): s += s % 3|"
        "   for i in range(len(k)): out[k[i]] += int(s)"
    )
    args = places(30_000, 5), places(5, 5), whole_numbers(9), 3
    assert_exact(schedule, from_lines(text, "k, out, z, n", tmp_path), [args])


def test_only_a_sum_of_floats_has_a_version_for_deterministic_mode(tmp_path):
    x, k = whole_numbers(4, 4), np.arange(4)
    assert "ordered" in examples.segment_sums.source(x, k, x.copy(), target=HOPPER)
    source = examples.histogram.source(k, k.copy(), target=HOPPER)
    assert "ordered" not in source
    assert "__shared__" in source


@pytest.mark.parametrize(
    "text",
    [
        f"{EACH}out[k[i]] = x[i]",
        f"{EACH}out[k[i]] += 1| x[i] = out[k[i]]",
        f"{EACH}out[k[i]] *= x[i]",
    ],
)
def test_any_other_scatter_stays_in_order(text, tmp_path):
    compiled = from_lines(text, "x, k, out", tmp_path)
    args = whole_numbers(50), places(50, 9), whole_numbers(9)
    assert "runs on one thread" in warnings_of(compiled, *args)[0]
    assert_exact("simulated", compiled, [args])


segment_sums = examples.segment_sums.as_op("test_loops::segment_sums", lambda x, k: x[:50])
total = examples.total.as_op("test_loops::total", lambda x: x[:1])


class Pooling(torch.nn.Module):
    def forward(self, x, segments):
        sums = segment_sums(x, segments)
        return sums, total(sums.flatten())


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_in_a_compiled_model(is_deterministic, device):
    x = torch.from_numpy(whole_numbers(3000, 700)).to(device)
    inputs, target = (
        (x, torch.randint(50, [3000], device=device)),
        {"cpu": "llvm"}.get(device, device),
    )
    build = functools.partial(tvm_bridge.compile, Pooling(), inputs, target)
    model = deterministically(build) if is_deterministic else build()
    expected = x.new_zeros(50, 700).index_add(0, inputs[1], x)
    for _ in range(2):
        torch.testing.assert_close(tuple(model(*inputs)), (expected, expected.sum()[None]))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 256, 5000, 2**20])
def test_the_examples_at_full_size(size):
    k = torch.randint(size, [2**22 + 3], device="cuda")
    examples.histogram(k, counts := k.new_zeros(size))
    assert counts.equal(k.bincount(minlength=size))
    x = torch.randint(-4, 5, [2**17, 130], device="cuda").float()
    examples.segment_sums(x, k, out := x.new_zeros(size, 130))
    assert out.equal(torch.zeros_like(out).index_add(0, k[: len(x)], x))
    deterministically(examples.segment_sums, -x, k, out)
    assert not out.any()

"""Sums are accurate at any length, and integers stay exact beside floats."""

import math

import numpy as np
import pytest
import torch

import tvm_bridge
from tests.support.loop_kernels import (
    ALSO_ON_OPENCL,
    HOPPER,
    assert_as_python,
    assert_within_ulps,
    from_lines,
    run_on,
    simulated_gpu,
    variant_of,
)
from tvm_bridge import KernelError, kernel, precision
from tvm_bridge.loops import _tune
from tvm_bridge.runtime._targets import resolve_target

HALVES = torch.float16, torch.bfloat16
# Each leaves the sum of `x` in `out[0]`. `zero` has zeros, of which the kernel knows nothing.
SUMS = {
    "local": "t = 0|for i in range(n): t += x[i]|out[0] = t",
    "element": "for i in range(n): out[0] += x[i]",
    "scatter": "for i in range(n): out[zero[0]] += x[i]",
    "nested": "for i in range(n // 4):| for j in range(4): out[0] -= -x[4 * i + j]",
    "conditional": "t = 0.0|for i in range(n + zero[0]): t = x[i] + t if x[i] else t|out[0] = t",
    "tuple": "t, c = 0.0, 0|for i in range(n): t, c = t + x[i], c + 1|out[0] = t",
    "scan": "t = 0.0|for i in range(n):| t += x[i]| out[n - 1 - i] = t",
    "in memory": "out[n - 1] = x[n - 1]|for i in range(n - 2, -1, -1): out[i] = out[i + 1] + x[i]",
    "in place": "for i in range(n): out[i] = x[i]|for i in range(1, n): out[-i - 1] += out[-i]",
    "around threads": "for i in range(n // 4):| for j in range(2):|  for k in range(4):"
    "|   out[j] += x[4 * i + k]|  out[2 + j] = out[4 + j]| out[4] = 1",
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_is_accurate_however_it_is_spelt(name, dtype, device, tmp_path):
    total = from_lines(SUMS[name], "x, zero, n, out", tmp_path)
    for n in 12, 100_004:
        x = (0.1 + 1e-3 * torch.rand(n, dtype=torch.float64)).to(device, dtype)
        out = torch.zeros_like(x)
        total(x, torch.zeros(1, dtype=torch.int64, device=device), n, out)
        assert_within_ulps(out[0], math.fsum(x.tolist()), 0.51 if dtype in HALVES else 2)


@kernel
def total(x, out):
    for i in range(len(x)):
        out[()] += x[i]


@kernel
def scatter(x, places, out):
    for i in range(len(x)):
        out[places[i]] += x[i]


DOUBLES = 1e-20, 5e-324, -0.012345678901234567, 2**-26, 1.2345678901234567e30


@ALSO_ON_OPENCL
def test_a_float64_constant_keeps_every_digit(device, tmp_path):
    scale = from_lines("|".join(f"x[{i}] *= {y}" for i, y in enumerate(DOUBLES)), "x", tmp_path)
    assert run_on(device, scale, np.ones(5))[0].tolist() == list(DOUBLES)
    assert scale.source(np.ones(5), target=HOPPER).count("__longlong_as_double") == 2 * 4


def test_the_host_computes_with_one_too(device, tmp_path):
    scale, args = from_lines("x[0] *= y * 0.1", "x, y", tmp_path), (np.ones(1), 3.0)
    assert_as_python(scale, *args, device=device)
    host = variant_of(scale, *args).build(resolve_target(HOPPER)).module
    assert "__longlong_as_double" not in host.inspect_source()


def test_so_does_one_of_a_compiled_model(device):
    class Scale(torch.nn.Module):
        def forward(self, x):
            return torch.stack([x * each for each in DOUBLES])

    x = torch.ones(3, dtype=torch.float64, device=device)
    assert tvm_bridge.compile(Scale(), x, "llvm" if device == "cpu" else device)(x).equal(
        Scale()(x)
    )


def test_more_ones_than_float32_can_count(device):
    x = torch.ones(2**25 if device == "cpu" else 2**24 + 64, device=device)
    out = x.new_zeros(())
    total(x, out)
    assert out == len(x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@ALSO_ON_OPENCL
def test_long_sums_keep_infinities_and_nans(device, dtype):
    for special in [np.inf], [-np.inf, 1], [np.inf, -np.inf], [np.nan], [np.finfo(dtype).max] * 9:
        x = np.concatenate([np.ones(99), special, np.ones(99)]).astype(dtype)
        assert_as_python(total, x, np.zeros((), dtype), device=device)
        assert_as_python(scatter, x, np.zeros(len(x), int), dtype([0, np.inf]), device=device)
    assert_as_python(scatter, dtype([1] * 99), np.ones(99, int), dtype([0, np.inf]), device=device)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("types", [{}, {"accumulate": "fp64"}], ids=str)
@ALSO_ON_OPENCL
def test_a_scatter_is_rounded_once(device, dtype, types):
    x, places = torch.rand(20_000).to(dtype), torch.randint(-3, 3, [20_000])
    x[:4], places[:4] = torch.tensor([6e4, 6e4, -6e4, -6e4]), 0  # Beyond float16, and back.
    out = torch.randn(4).to(dtype)
    expected = out.double().index_add(0, places % 4, x.double()).to(dtype)
    out = out.to(device)
    precision(types)(scatter)(x.to(device), places.to(device), out)
    assert torch.equal(out.cpu(), expected)


def test_a_store_starts_a_scattered_sum_afresh(device, tmp_path):
    text = "for i in range(len(x)):| out[k[i]] += x[i]| if x[i] > 99: out[k[i]] = 0"
    text += "|out[1] = 0|for i in range(2): out[k[i] + 1] += x[i]"
    x, k = np.float16([1] * 3001 + [100, 0.25]), np.zeros(3003, int)
    k[5:2900] = 1
    *_, out = run_on(device, from_lines(text, "x, k, out", tmp_path), x, k, np.zeros(2, "f2"))
    assert out.tolist() == [0.25, 2]


@kernel
def product(a, b, out):
    for k in range(len(b)):
        for i in range(len(a)):
            for j in range(b.shape[1]):
                out[i, j] += a[i, k] * b[k, j]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@ALSO_ON_OPENCL
def test_the_sums_of_a_register_tile(device, dtype):
    a, b = torch.full((9, 20_001), 0.1, dtype=dtype), torch.ones(20_001, 35, dtype=dtype)
    runs = [product]
    if device == "cpu":
        runs.append(simulated_gpu(product, a, b, a.clone(), backwards=True))
    for run in runs:
        out = torch.zeros(9, 35, dtype=dtype, device=device)
        run(a.to(device), b.to(device), out)
        assert_within_ulps(out, a[0, 0].item() * len(b), 0.51 if dtype in HALVES else 4)


def test_a_sum_that_the_user_compensates_stays_right(tmp_path):
    text = "s = c = 0.0|for i in range(len(x)):| y = x[i] - c| t = s + y| c = (t - s) - y| s = t"
    kahan = from_lines(text + "|out[0] = s", "x, out", tmp_path)
    assert_as_python(kahan, np.full(5000, 0.1, "f4"), np.zeros(1, "f4"))


@kernel
def spread(x, out):
    for i in range(len(x)):
        out[i % len(out)] += x[i]


spread_op = spread.as_op("test_loops::spread", lambda x: x[:2])


class Spread(torch.nn.Module):
    def forward(self, x):
        return spread_op(x)


@pytest.mark.slow
def test_saved_and_inlined_kernels_are_as_accurate(device, tmp_path):
    x = torch.ones(10_000, dtype=torch.float16, device=device)
    target = "cuda" if device == "cuda" else "llvm"
    out = x.new_zeros(2)
    spread.save(tmp_path / "spread.so", target, x, out)
    tvm_bridge.load(tmp_path / "spread.so")(x, out)
    compiled = tvm_bridge.compile(Spread(), x, target)
    assert out.tolist() == compiled(x).tolist() == compiled(x).tolist() == [5000, 5000]


@pytest.mark.gpu
def test_a_residual_is_cleared_in_each_replay_of_a_graph():
    x = torch.full([10_002], 1.0, dtype=torch.float16, device="cuda")
    expected = spread_op(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = spread_op(x)
    for _ in range(4):
        graph.replay()
        assert torch.equal(out, expected)


def test_what_is_tuned_is_as_accurate():
    args = torch.full((2, 100_000), 0.1), torch.ones(100_000, 2), torch.zeros(2, 2)
    call = product._describe(args, {})
    function, inputs, outputs = _tune._as_function(product._variant(call.parameters), call)
    _tune._Tuned(_tune.tirx.build(function, "llvm")["main"], inputs, outputs)(call)
    assert_within_ulps(args[2], args[0][0, 0].item() * 100_000, 1)
    with pytest.raises(KernelError, match="a float64 sum of over 4096 terms"):
        product.tune(*(x.double() for x in args))


def test_what_is_tuned_keeps_nans_and_exact_quotients(tmp_path):
    text = "for i in range(len(x)):| a[i] = x[i] * 0.0| b[i] = x[i] - x[i]| c[i] = x[i] / 49"
    text += "| d[i] = (not x[i] < 1) + 2 * (x[i] != x[i]) + 4 * (max(x[i], 0.0) >= 0)"
    function = from_lines(text, "x, a, b, c, d", tmp_path)
    x = torch.tensor([math.nan, math.inf, *range(0, 4900, 49)])
    found, expected = torch.zeros(2, 4, len(x))
    function(x, *expected)
    call = function._describe((x, *found), {})
    tir, inputs, outputs = _tune._as_function(function._variant(call.parameters), call)
    _tune._Tuned(_tune.tirx.build(tir, "llvm")["main"], inputs, outputs)(call)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@kernel
def integers_beside_floats(k, x, out, wide):
    best = -math.inf
    for i in range(len(k)):
        best = max(best, k[i])
        value = k[i]
        if x[i] < 0:
            value = x[i]
        out[i, 0], out[i, 1] = best, value
        out[i, 2] = k[i] if x[i] > 0 else x[i]
        out[i, 3] = max(x[i], k[i], 0) + min(k[i], 0)
        out[i, 4] = (-value + 2**53) // 3 % 1000 if x[i] >= 0 else abs(value)
        out[i, 5] = (value == k[i] - 1) + 2 * (value > k[i] - 1) + 4 * (int(value) & 3)
        out[i, 6] = max(x[i] and k[i], 0.5)
        best, value = value, best
        out[i, 7] = round(value)
        wide[i] = best / 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@ALSO_ON_OPENCL
def test_an_integer_stays_exact_beside_floats(device, dtype):
    k = np.int64([2**24 + 1, 2**40 + 1, -(2**60) - 1, 7, 2**53 + 1, 2**62 + 3, 5])
    x = dtype([2**24, 1.5, 3, -2.5, 1, 2, 0])
    out, wide = np.zeros((len(k), 8), np.int64), np.zeros(len(k))
    found = run_on(device, integers_beside_floats, k, x, out, wide)
    integers_beside_floats.function(k.tolist(), x.tolist(), out, wide)
    np.testing.assert_array_equal(found[2], out)
    np.testing.assert_array_equal(found[3], wide)


def test_a_long_chain_of_mixed_numbers_compiles_quickly(tmp_path):
    value = "x[i]"
    for step in range(12):
        value = f"{'min' if step % 2 else 'max'}({value}, k[i] + {step * (-1) ** step}) + k[i]"
    chain = from_lines(f"for i in range(len(x)): out[i] = {value}", "x, k, out", tmp_path)
    assert_as_python(chain, np.arange(-9.5, 9), np.arange(19) % 5 - 2, np.zeros(19, int))

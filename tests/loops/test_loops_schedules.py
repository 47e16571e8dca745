"""Which loops become threads, what hints may change, and the code that results."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi

from examples import python_kernels as examples
from tests.support.loop_kernels import (
    ALSO_ON_OPENCL,
    HOPPER,
    assert_as_python,
    define,
    nests_of,
    raises_at,
    simulated_gpu,
    suppress_in_order,
    variant_of,
    whole_numbers,
)
from tvm_bridge import KernelError, kernel, optimize_hint
from tvm_bridge.loops._statements import Launch, Loop, Store, loads_in, walk


@kernel
@optimize_hint({"vectorize": True, "tile": (32, 32)})
def correlate(image, weight, out):
    H, W = out.shape
    KH, KW = weight.shape
    for h in range(H):
        for w in range(W):
            for kh in range(KH):
                for kw in range(KW):
                    out[h, w] += image[h + kh, w + kw] * weight[kh, kw]


CORRELATE = whole_numbers(45, 39), whole_numbers(3, 3), whole_numbers(43, 37)


@pytest.mark.parametrize(
    ("body", "nests"),
    [
        ("for i in range(n):|for j in range(n):|y[i, j] = x[j, i]", ["i j"]),
        ("for i in range(n):|for j in range(n):|v[i * n + j] = x[i, j]", ["i j"]),
        ("for i in range(n):|for j in range(n + 1):|v[i * n + j] = x[i, j]", ["j"]),
        ("for k in range(n):|for i in range(n):|v[i] += x[k, i]", ["i"]),
        ("for i in range(1, n):|for j in range(n):|y[i, j] += y[i - 1, j]", ["j"]),
        ("for i in range(1, n):|for j in range(1, n):|y[i, j] = y[i - 1, j] + y[i, j - 1]", []),
        ("for i in range(n):|v[2 * i] = v[2 * i + 1]", ["i"]),
        ("for i in range(n):|v[i] = v[i + n]", ["i"]),
        ("for i in range(n):|v[i] = v[i + 1]", []),
        ("for i in range(n):|v[i // 2] = x[i, 0]", []),
        ("for i in range(n):|v[int(x[i, 0])] = 1", []),
        ("for i in range(n):|s = x[i, 0]; y[i, 0] = s; s = 2; y[i, 1] = s", ["i"]),
        ("for i in range(n):|t = t + x[i, 0]; v[i] = t", []),
        ("for i in range(n):|s = v[i]\n        for j in range(n): y[i, j] = s", ["i j"]),
    ],
)
def test_only_independent_loops_become_threads(body, nests, tmp_path):
    lines = "".join(f"\n{'    ' * depth}{x}" for depth, x in enumerate(body.split("|"), 1))
    function = define(tmp_path / "f.py", f"def f(x, y, v, n):\n    t = 0{lines}")
    assert nests_of(kernel(function), np.zeros((1, 1)), np.zeros((1, 1)), np.zeros(1), 1) == nests


def test_sums_stay_in_registers():
    for device in "cpu", "cuda":
        body = variant_of(correlate, *CORRELATE).scheduled(device, is_fast=True).body
        sums = [x for x in walk(body) if isinstance(x, Loop) and x.counter.data.startswith("kh")]
        assert sums
        assert not any(isinstance(x, Store) for x in walk(sums))
        assert {x.tensor for x in loads_in(sums)} == {"image", "weight"}


@kernel
def two_steps(x, middle, out):
    for i in range(len(middle)):
        middle[i] = x[i] + 1
    for j in range(len(out)):
        out[j] = middle[j] * x[j]


@kernel
def reversal(x, middle, out):
    for i in range(len(x)):
        middle[i] = x[i] + 1
    for j in range(len(x)):
        out[j] = middle[len(x) - 1 - j]


def test_nests_are_fused_where_that_is_safe():
    args = whole_numbers(50), whole_numbers(50), whole_numbers(50)
    assert nests_of(examples.scaled_silu_add, *args[:2], 1.0, args[2]) == ["i"]
    assert nests_of(optimize_hint({"fuse": False})(two_steps), *args) == ["i", "j"]
    assert nests_of(reversal, *args) == ["i", "j"]
    # One nest for when the lengths turn out equal, and the two for when they do not.
    assert nests_of(two_steps, *args) == ["i", "i", "j"]
    assert_as_python(two_steps, *args)
    assert_as_python(two_steps, *args[:2], whole_numbers(20))
    with raises_at(KernelError, reversal.function, "for j", "fuse=True is refused"):
        optimize_hint({"fuse": True})(reversal)(*args)


@pytest.mark.parametrize(
    "hints", [{"parallel": ["h", "kh"]}, {"vectorize": "kh"}, {"tile": (2, 2, 2)}]
)
def test_a_hint_that_could_change_the_result_is_refused(hints):
    reason = "could change the result, as the loop over kh may store to an element of out"
    with raises_at(KernelError, correlate.function, "for kh", reason):
        optimize_hint(hints)(correlate)(*CORRELATE)


def test_other_refused_hints():
    @kernel
    @optimize_hint({"parallel": True})
    def scan(x, out):
        total = 0
        for i in range(len(x)):
            total += x[i]
            out[i] = total

    with raises_at(KernelError, scan.function, "for i", "loop over i carries total"):
        scan(np.ones(3), np.ones(3))
    with pytest.raises(KernelError, match="no loop is over z"):
        optimize_hint({"parallel": "z"})(correlate)(*CORRELATE)
    with pytest.raises(KernelError, match="does not fit a GPU's block"):
        optimize_hint({"tile": (1000, 1000)})(correlate).source(*CORRELATE, target=HOPPER)


def test_hints_override_the_schedule():
    def threads(hints):
        body = (
            variant_of(optimize_hint(hints)(correlate), *CORRELATE)
            .scheduled("cuda", is_fast=True)
            .body
        )
        return {x.threads for x in walk(body) if isinstance(x, Launch)}

    assert threads({}) == {32 * 32 // 8}
    assert threads({"per_thread": (2, 1)}) == {32 * 32 // 2}
    assert threads({"tile": (8, 16), "per_thread": (1, 1)}) == {8 * 16}
    assert nests_of(optimize_hint({"parallel": "w", "tile": 32})(correlate), *CORRELATE) == ["w"]
    assert nests_of(optimize_hint({"parallel": False})(kernel(two_steps)), *[np.ones(1)] * 3) == []


@kernel
def diffuse(u, spare, steps):
    """The host runs the loop over time; one thread sums, and passes the total on."""
    for _ in range(steps):
        for i in range(1, len(u) - 1):
            spare[i] = u[i - 1] + u[i + 1] - u[i]
        for i in range(1, len(u) - 1):
            u[i] = spare[i] % 8
    total, largest = 0, False
    for i in range(len(u)):
        total += u[i]
        largest = largest or u[i] == 7
    for i in range(len(u)):
        spare[i] = u[i] - total * largest
    for i in range(int(u[1]) + 600):
        u[i] = i


@kernel
def matmul(a, b, out):
    for i in range(len(a)):
        for j in range(b.shape[1]):
            out[i, j] = 0
        for k in range(len(b)):
            for j in range(b.shape[1]):
                out[i, j] += a[i, k] * b[k, j]


IMAGE = whole_numbers(2, 3, 19, 21)
BOXES = np.abs(whole_numbers(600, 4)) + np.float32([0, 0, 5, 5])
SCHEDULES = {
    "tiles": (correlate, [CORRELATE, (*CORRELATE[:1], whole_numbers(2, 1), CORRELATE[2])]),
    "vectors": (two_steps, [[whole_numbers(n) for _ in range(3)] for n in (0, 3, 1024, 2051)]),
    "stencil": (examples.stencil, [(x, 2.0, -1.0, x.copy()) for x in [whole_numbers(7, 13, 70)]]),
    "windows": (
        examples.depthwise_forward,
        [(IMAGE, whole_numbers(3, *size), IMAGE.copy()) for size in [(3, 3), (5, 5), (3, 1)]],
    ),
    "steps": (diffuse, [(whole_numbers(700), whole_numbers(700), 3)]),
    "product": (matmul, [(whole_numbers(9, 7), whole_numbers(7, 35), whole_numbers(9, 35))]),
    "one block": (suppress_in_order, [(BOXES, 0.25, np.ones(600, bool))]),
}


@pytest.mark.parametrize("name", SCHEDULES)
@ALSO_ON_OPENCL
def test_schedules(name, device):
    compiled, calls = SCHEDULES[name]
    for args in calls:
        assert_as_python(compiled, *args, device=device)


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_gpus_schedules_backwards_on_the_cpu(name):
    compiled, calls = SCHEDULES[name]
    run = simulated_gpu(compiled, *calls[0], backwards=True)
    for args in calls:
        assert_as_python(compiled, *args, run=run)


def test_the_cpus_code_has_threads_and_vectors():
    for name in "stencil", "tiles":
        compiled, calls = SCHEDULES[name]
        source = compiled.source(*calls[0])
        assert "ParallelLaunch" in source
        assert re.search(r"fmul <\d+ x float>", source)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_gpus_code_compiles_to_vectors_and_registers(tmp_path):
    def fast_ptx(name):
        compiled, calls = SCHEDULES[name]
        (tmp_path / "kernel.cu").write_text(compiled.source(*calls[0], target=HOPPER))
        subprocess.run(["nvcc", "-arch=sm_90", "-ptx", "kernel.cu"], cwd=tmp_path, check=True)
        entries = (tmp_path / "kernel.ptx").read_text().split(".entry ")
        return next(x for x in entries if x.startswith("python_kernel_fast_kernel("))

    assert "ld.global.nc.v4.f32" in fast_ptx("vectors")
    stencil = fast_ptx("stencil")
    assert not re.search(r"\.local|div\.[su]64", stencil)
    assert "bar.sync" not in stencil
    one_block = fast_ptx("one block")
    assert "bar.sync" in one_block
    assert "ld.global.nc" not in one_block


def test_passes_run_on_the_scheduled_tir_and_are_part_of_the_cache_key(builds):
    def replacing_one_with(value):
        def change(node):
            is_one = isinstance(node, tvm.tirx.FloatImm) and node.value == 1
            return tvm.tirx.FloatImm("float32", value) if is_one else node

        @tvm.tirx.transform.prim_func_pass(opt_level=0)
        def replace(function, mod, context):
            return function.with_body(
                tvm_ffi.structural_map(function.body, (tvm.tirx.FloatImm, change))
            )

        return replace

    for value in 5, 7, 5:
        changed = kernel(passes=[replacing_one_with(value)])(two_steps.function)
        x, middle, out = torch.zeros(3, 4)
        changed(x, middle, out)
        assert middle.tolist() == [value] * 4
    assert len(builds) == 2
    for each in changed, kernel(changed):
        assert "T.float32(5.0)" in each.source(x, middle, out, tir=True)
    with pytest.raises(TypeError, match="needs to return an IRModule"):
        kernel(two_steps.function, passes=[lambda mod: None])(x, middle, out)


def test_tvms_own_passes():
    simplified = kernel(
        correlate, passes=[tvm.tirx.transform.RemoveNoOp(), tvm.tirx.transform.StmtSimplify()]
    )
    assert_as_python(simplified, *CORRELATE)

"""The matrix product's schedules, and the functions that time and check them."""

import math
import re

import pytest
import tvm
from tvm import te
from tvm.s_tir import Schedule, Trace

from benchmarks import tvm_schedule
from tests.support import toolchain
from torch_kernels.benchmark import TimingResult
from tvm_bridge.schedules import (
    apply_gpu_schedule,
    apply_schedule_primitives,
    benchmark_schedule,
    create_matmul_module,
    verify_correctness,
)

HOPPER = {"kind": "cuda", "arch": "sm_90"}
HOPPER_LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}
GPU_CASES = [
    ((256, 128, 64), ()),
    ((1, 1, 1), ()),
    ((131, 257, 37), ()),
    ((67, 5, 101), (64, 32, 8)),
    ((13, 31, 7), (6, 9, 3)),
    ((999, 33, 35), (736, 16, 16)),  # The largest that fits shared memory.
]


@pytest.mark.parametrize(
    ("sizes", "tiles"),
    [
        ((64, 96, 32), ()),
        ((1, 1, 1), ()),
        ((1, 64, 8), ()),
        ((32, 1, 3), ()),
        ((67, 131, 37), ()),
        ((5, 3, 7), (1, 1)),
        ((23, 17, 11), (7, 3)),
        ((40, 50, 70), (24, 64)),
        ((19, 19, 19), (17, 2)),
    ],
    ids=str,
)
def test_the_cpu_schedule_is_right_at_any_size(sizes, tiles):
    sch = apply_schedule_primitives(create_matmul_module(*sizes), *tiles)
    assert verify_correctness(sch, "llvm", *sizes)


def test_the_cpu_schedule_keeps_bounds_out_of_its_vector_loop():
    script = apply_schedule_primitives(create_matmul_module(67, 131, 37)).mod.script()
    loops, update = script.split('sblock("C_update")')
    assert "T.parallel" in loops
    assert "T.vectorized" in loops.splitlines()[-2]
    assert "T.where" not in update.split("sblock(")[0]


@pytest.mark.parametrize("apply", [apply_schedule_primitives, apply_gpu_schedule])
def test_scheduling_leaves_its_argument_alone(apply):
    mod = create_matmul_module(9, 9, 9)
    apply(mod)
    tvm.ir.assert_structural_equal(mod, create_matmul_module(9, 9, 9))


@pytest.mark.parametrize(("sizes", "tiles"), GPU_CASES[1:], ids=str)
def test_the_gpu_schedule_is_right_with_its_threads_as_loops(sizes, tiles):
    mod = create_matmul_module(*sizes)
    trace = apply_gpu_schedule(mod, *tiles).trace
    serial = Schedule(mod)
    steps = [step for step in trace.insts if step.kind.name != "Bind"]
    Trace(steps, {}).apply_to_schedule(serial, remove_postproc=False)
    for copy in serial.get_producers(serial.get_sblock("C_update")):
        if serial.get(copy).name_hint.endswith("shared"):
            serial.set_scope(copy, 0, "global")
    assert verify_correctness(serial, "llvm", *sizes)


def test_a_blocks_threads_together_fetch_its_whole_tiles():
    sch = apply_gpu_schedule(create_matmul_module(256, 256, 64), 64, 32, 8)
    fetched = {}
    for copy in sch.get_producers(sch.get_sblock("C_update")):
        extents = [int(sch.get(loop).extent) for loop in sch.get_loops(copy)[-3:]]
        fetched[sch.get(copy).name_hint] = math.prod(extents)
    assert (fetched["A_shared"], fetched["B_shared"]) == (64 * 16, 16 * 32)


@pytest.mark.slow
def test_the_gpu_schedule_compiles_for_hopper_without_spills(tmp_path):
    sources = []
    for index, (sizes, tiles) in enumerate(GPU_CASES):
        mod = apply_gpu_schedule(create_matmul_module(*sizes), *tiles).mod
        source = tvm.tirx.build(mod, HOPPER | HOPPER_LIMITS).imports[0].inspect_source()
        assert source.count("__syncthreads()") >= 1
        assert "__shared__" in source
        kernel = source[source.index('extern "C" __global__') :]
        sources.append(kernel.replace("main_kernel", f"kernel_{index}"))
    path = tmp_path / "kernels.cu"
    path.write_text("#include <cstdint>\n" + "\n".join(sources))
    flags = [
        "-arch=sm_90",
        "-cubin",
        "-diag-suppress=177",
        "-Xptxas=--warn-on-spills,--warning-as-error",
    ]
    toolchain.run(toolchain.cuda_toolkit().nvcc, *flags, path, "-o", tmp_path / "kernels.cubin")


@pytest.mark.gpu
@pytest.mark.parametrize(("sizes", "tiles"), GPU_CASES, ids=str)
def test_the_gpu_schedule_is_right_at_any_size(sizes, tiles):
    sch = apply_gpu_schedule(create_matmul_module(*sizes), *tiles)
    assert verify_correctness(sch, "cuda", *sizes)


@pytest.mark.gpu
def test_timing_waits_for_the_gpu():
    sizes = (4096, 4096, 4096)
    sch = apply_gpu_schedule(create_matmul_module(*sizes))
    result = benchmark_schedule(sch, "cuda", *sizes, warmup_iters=1, bench_iters=2)
    assert result.min_ms > 0.5  # A launch alone takes microseconds.


def test_timing_counts_its_iterations():
    sch = apply_schedule_primitives(create_matmul_module(8, 16, 24))
    result = benchmark_schedule(sch, m=8, n=16, k=24, warmup_iters=0, bench_iters=3)
    assert isinstance(result, TimingResult)
    assert result.iterations == 3
    assert 0 < result.min_ms <= result.mean_ms <= result.max_ms


def altered_product(alter, rows=8, terms=512):
    """An 8 x 8 x 512 product with `alter(value, i, j)` in place of each element."""
    a, b = te.placeholder((8, 512), name="A"), te.placeholder((512, 8), name="B")
    r = te.reduce_axis((0, terms))
    product = te.compute((8, 8), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r))

    def write(inputs, outputs):
        builder = tvm.script.tirx
        with tvm.script.ir_builder.IRBuilder() as frame, builder.grid(rows, 8) as (i, j):
            builder.buffer_store(outputs[0], alter(inputs[0][i % 8, j], i, j), [i, j])
        return frame.get()

    c = te.extern((8, 8), [product], write, dtype="float32")
    return tvm.IRModule({"main": te.create_prim_func([a, b, c])})


def in_one_element(change):
    return lambda value, i, j: te.if_then_else(i * 8 + j == 29, value + change, value)


@pytest.mark.parametrize(
    ("options", "is_right"),
    [
        pytest.param({}, True, id="right"),
        pytest.param({"alter": in_one_element(0.01)}, False, id="one wrong element"),
        pytest.param({"alter": in_one_element(float("nan"))}, False, id="one NaN"),
        pytest.param({"alter": in_one_element(float("inf"))}, False, id="one infinity"),
        pytest.param({"rows": 7}, False, id="an unwritten row"),
        pytest.param({"rows": 9}, False, id="past the end"),
        pytest.param({"terms": 511}, False, id="a missing term"),
    ],
)
def test_verification_tells_right_from_wrong(options, is_right):
    mod = altered_product(**{"alter": lambda value, i, j: value} | options)
    assert verify_correctness(Schedule(mod), m=8, n=8, k=512) is is_right


def test_verification_allows_for_cancellation_but_obeys_rtol():
    sizes = (64, 64, 8192)
    sch = apply_schedule_primitives(create_matmul_module(*sizes))
    assert verify_correctness(sch, "llvm", *sizes)
    assert not verify_correctness(sch, "llvm", *sizes, rtol=1e-10)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda mod: create_matmul_module(4, 0, 4), ValueError, "n is 0, but must be at least 1"),
        (lambda mod: create_matmul_module(4, 4, 2.0), TypeError, "k is 2.0, but must be an int"),
        (lambda mod: create_matmul_module(True, 4, 4), TypeError, "m is True"),
        (lambda mod: apply_schedule_primitives(mod, -32), ValueError, "block_size is -32"),
        (lambda mod: apply_schedule_primitives(mod, k_tile=0), ValueError, "k_tile is 0"),
        (lambda mod: apply_schedule_primitives(Schedule(mod)), TypeError, "must be an IRModule"),
        (lambda mod: apply_schedule_primitives(tvm.IRModule()), ValueError, "unscheduled product"),
        (lambda mod: apply_gpu_schedule(apply_gpu_schedule(mod).mod), ValueError, "unscheduled"),
        (lambda mod: apply_gpu_schedule(mod, thread_tile=0), ValueError, "thread_tile is 0"),
        (lambda mod: apply_gpu_schedule(mod, thread_tile=64), ValueError, "4096 threads"),
        (lambda mod: apply_gpu_schedule(mod, block_n=48), ValueError, "block_n is 48"),
        (lambda mod: apply_gpu_schedule(mod, 736, 32), ValueError, "53376 bytes of shared"),
        (lambda mod: apply_gpu_schedule(mod, thread_tile=4), ValueError, "1024 sums"),
        (lambda mod: verify_correctness(mod, "llvm", 4, 5, 6, -1), ValueError, "rtol is -1"),
        (lambda mod: verify_correctness(None), TypeError, "must be a Schedule"),
        (lambda mod: benchmark_schedule(mod, "llvm", 4, 5, 6, 0, 0), ValueError, "bench_iters"),
        (lambda mod: benchmark_schedule(mod, HOPPER, 4, 5, 6), ValueError, "binds no threads"),
        (
            lambda mod: benchmark_schedule(apply_gpu_schedule(mod), "llvm", 4, 5, 6),
            ValueError,
            "binds GPU threads, but the target is llvm",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(create_matmul_module(4, 5, 6))


@pytest.mark.parametrize("evaluate", [benchmark_schedule, verify_correctness])
def test_sizes_must_be_those_of_the_schedule(evaluate):
    sch = apply_schedule_primitives(create_matmul_module(4, 5, 6))
    message = "sch takes float32[4, 6], float32[6, 5], float32[4, 5], but m=5, n=4, k=6 means"
    with pytest.raises(ValueError, match=re.escape(message)):
        evaluate(sch, m=5, n=4, k=6)


def test_the_benchmark_times_both_schedules_unless_one_is_wrong(monkeypatch):
    times = tvm_schedule.time_schedules(size=32, rounds=1)
    assert list(times) == ["TE's default", "Scheduled"]
    assert min(times.values()) > 0
    monkeypatch.setattr(tvm_schedule, "verify_correctness", lambda *arguments: False)
    with pytest.raises(RuntimeError, match="the product is wrong"):
        tvm_schedule.time_schedules(size=32, rounds=1)

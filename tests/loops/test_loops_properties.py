"""Generated programs give what Python gives, on every schedule."""

import contextlib
import os

import numpy as np
import pytest

from tests.support.loop_kernels import NEEDS_OPENCL, copies, define, run_on, simulated_gpu
from tests.support.random_kernels import ControlGenerator, Generator, ReductionGenerator
from tvm_bridge import KernelError, kernel, optimize_hint
from tvm_bridge.loops.codegen import _cpu_reductions, _gpu_plan

# For a longer search: TORCH_KERNELS_SEEDS=2000 pytest tests/loops/test_loops_properties.py
SEEDS = int(os.environ.get("TORCH_KERNELS_SEEDS", "24"))
CALLS = 4
KINDS = Generator, ControlGenerator, ReductionGenerator


@pytest.fixture(autouse=True)
def _short_loops_are_shared(monkeypatch):
    monkeypatch.setattr(_gpu_plan, "_TEAMS", ((16, 32), (200, 256)))
    monkeypatch.setattr(_gpu_plan, "_ALL_TEAMS", ((8, 8), (200, 256)))
    monkeypatch.setattr(_gpu_plan, "_LEAST_FOR_PART", 200)
    monkeypatch.setattr(_gpu_plan, "_FEW_BLOCKS", 3)
    monkeypatch.setattr(_gpu_plan, "_LEAST_FOR_THREAD", 4)
    monkeypatch.setattr(_cpu_reductions, "_LEAST_FOR_PART", 128)


def programs(count):
    plain = [(Generator, seed) for seed in range(count)]
    return plain + [(kind, seed) for kind in KINDS[1:] for seed in range(count // 3)]


class Elements:
    """An array whose elements are Python's numbers, which raise when divided by zero."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return self.array[index].item()

    def __setitem__(self, index, value):
        self.array[index] = value


def compile_program(generator, path, args, prepare):
    function = define(path, generator.text)
    # A hint may be refused. One that is accepted must not change the result.
    with contextlib.suppress(KernelError):
        hinted = kernel(optimize_hint(generator.hints)(function))
        hinted.source(*args, tir=True)
        return function, prepare(hinted)
    return function, prepare(kernel(function))


def check(generator, path, device, prepare):
    calls = [generator.arguments() for _ in range(CALLS)]
    print(generator.hints, generator.text, sep="\n")
    function, run = compile_program(generator, path, calls[0], lambda x: prepare(x, calls[0]))
    for args in calls:
        expected = copies(args)
        try:
            function(*(Elements(x) if isinstance(x, np.ndarray) else x for x in expected))
        except (IndexError, ZeroDivisionError):
            # Of several errors, any may be the one reported.
            with pytest.raises((IndexError, ZeroDivisionError), match=f"{path}:"):
                run_on(device, run, *args)
        else:
            for found, wanted in zip(run_on(device, run, *args), expected, strict=True):
                np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(("kind", "seed"), programs(SEEDS))
def test_on_the_cpu(kind, seed, tmp_path):
    check(kind(seed), tmp_path / "program.py", "cpu", lambda compiled, args: compiled)


@pytest.mark.parametrize(("kind", "seed"), programs(SEEDS))
def test_the_gpus_threads_one_by_one(kind, seed, tmp_path):
    def prepare(compiled, args):
        return simulated_gpu(compiled, *args, backwards=seed % 4 > 0)

    check(kind(10_000 + seed), tmp_path / "program.py", "cpu", prepare)


@NEEDS_OPENCL
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", sorted({*range(SEEDS // 4), 23}))  # That has many barriers.
def test_on_opencl(kind, seed, tmp_path):
    def prepare(compiled, args):
        return kernel(compiled, target="opencl")

    check(kind(20_000 + seed), tmp_path / "program.py", "cpu", prepare)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(12))
def test_on_the_gpu(kind, seed, tmp_path):
    check(kind(10_000 + seed), tmp_path / "program.py", "cuda", lambda compiled, args: compiled)

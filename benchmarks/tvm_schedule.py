"""Races `apply_schedule_primitives` against TE's default schedule, on one CPU core."""

import argparse
import os
import sys
from collections.abc import Sequence

import numpy as np
import tvm

from torch_kernels.benchmark import Loop, format_environment_info, race
from tvm_bridge.importing import resolve_target
from tvm_bridge.schedules import apply_schedule_primitives, create_matmul_module, verify_correctness


def time_schedules(size: int, rounds: int) -> dict[str, float]:
    """Each schedule's microseconds per product. Raises if a product is wrong."""
    default = create_matmul_module(size, size, size)
    modules = {"TE's default": default, "Scheduled": apply_schedule_primitives(default).mod}
    matrices = np.random.default_rng(0).standard_normal((3, size, size), np.float32)
    tensors = [tvm.runtime.tensor(matrix) for matrix in matrices]
    loops = {}
    for name, mod in modules.items():
        if not verify_correctness(mod, "llvm", size, size, size):
            raise RuntimeError(f"{name}: the product is wrong")
        loops[name] = Loop(tvm.tirx.build(mod, resolve_target("llvm"))["main"], [tensors])
    return race(loops, rounds=rounds, round_ms=250)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tvm_schedule", description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="m, n and k (default: 1024)")
    parser.add_argument("--rounds", type=int, default=5, help="turns per variant (default: 5)")
    options = parser.parse_args(argv)
    if min(options.size, options.rounds) < 1:
        parser.error("--size and --rounds must be at least 1")

    os.environ["TVM_NUM_THREADS"] = "1"  # Read when TVM's thread pool is first used.
    if tvm.runtime.num_threads() != 1:
        raise RuntimeError("TVM's thread pool has already started with several threads")
    times = time_schedules(options.size, options.rounds)
    environment = format_environment_info() | {"TVM": tvm.__version__}
    print(", ".join(f"{key}: {value}" for key, value in environment.items()), end="\n\n")
    print("| Schedule | Time | GFLOP/s | Speed-up |\n| --- | --- | --- | --- |")
    for name, time in times.items():
        gflops, speedup = 2 * options.size**3 / time / 1000, times["TE's default"] / time
        print(f"| {name} | {time / 1000:.1f} ms | {gflops:.1f} | {speedup:.1f}x |")
    return 0


if __name__ == "__main__":
    sys.exit(main())

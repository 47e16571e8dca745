"""Timing a scheduled product, and checking its result."""

import math
from collections.abc import Callable

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm.s_tir import Schedule
from tvm.s_tir.meta_schedule.arg_info import ArgInfo
from tvm.target import Target

from torch_kernels.benchmark import TimingResult, benchmark_function
from tvm_bridge.runtime._targets import TargetLike, exact_cuda_math, resolve_target
from tvm_bridge.schedules._matmul import check_sizes

# Elements after C, which show a tile that was written past its end.
_GUARD_ELEMENTS = 2**18


def _module_of(sch: Schedule | tvm.IRModule, m: int, n: int, k: int) -> tvm.IRModule:
    """The module of `sch`, which must take the matrices of an m x n x k product."""
    check_sizes(m=m, n=n, k=k)
    mod = sch.mod if isinstance(sch, Schedule) else sch
    if not isinstance(mod, tvm.IRModule):
        raise TypeError(f"sch is a {type(sch).__name__}, but must be a Schedule or an IRModule")
    arguments = ArgInfo.from_prim_func(mod["main"])
    taken = ", ".join(f"{argument.dtype}{list(argument.shape)}" for argument in arguments)
    needed = f"float32[{m}, {k}], float32[{k}, {n}], float32[{m}, {n}]"
    if taken != needed:
        raise ValueError(f"sch takes {taken}, but m={m}, n={n}, k={k} means {needed}")
    return mod


def _check_threads(mod: tvm.IRModule, target: Target) -> None:
    has_threads = "T.thread_binding(" in mod.script()
    if has_threads and "gpu" not in target.keys:
        raise ValueError(f"sch binds GPU threads, but the target is {target.kind.name}")
    if not has_threads and "gpu" in target.keys:
        raise ValueError(
            f"the target is {target.kind.name}, but sch binds no threads: see apply_gpu_schedule"
        )


def _random_matrix(rng: np.random.Generator, rows: int, columns: int) -> NDArray[np.float32]:
    # No element is near zero, so no missing term can pass for rounding.
    magnitudes = rng.uniform(0.5, 1.5, (rows, columns))
    return np.asarray(magnitudes * rng.choice([-1, 1], (rows, columns)), np.float32)


def _prepare(
    sch: Schedule | tvm.IRModule, target: TargetLike, m: int, n: int, k: int
) -> tuple[Callable[[], None], list[tvm.runtime.Tensor]]:
    """A call that runs `sch` and waits; and A, B, and a flat C with its guard, full of NaN."""
    mod = _module_of(sch, m, n, k)
    resolved = resolve_target(target)
    _check_threads(mod, resolved)
    device = tvm.device(resolved.get_target_device_type())
    if not device.exist:
        raise RuntimeError(f"the target is {resolved.kind.name}, but TVM finds no such device")
    with resolved, exact_cuda_math():
        kernel = tvm.tirx.build(mod, resolved)["main"]
    rng = np.random.default_rng(0)
    a, b = _random_matrix(rng, m, k), _random_matrix(rng, k, n)
    c = np.full(m * n + _GUARD_ELEMENTS, np.nan, np.float32)
    tensors = [tvm.runtime.tensor(matrix, device) for matrix in (a, b, c)]
    arguments = [*tensors[:2], tensors[2]._create_view((int(m), int(n)))]

    def run() -> None:
        kernel(*arguments)
        device.sync()

    return run, tensors


def benchmark_schedule(
    sch: Schedule | tvm.IRModule,
    target: TargetLike = "llvm",
    m: int = 1024,
    n: int = 1024,
    k: int = 1024,
    warmup_iters: int = 5,
    bench_iters: int = 20,
) -> TimingResult:
    """Compiles `sch`, a product of the given sizes, and times each call by the wall clock.

    A module stands for its own schedule. On a GPU, the time includes the launch and the wait.
    """
    run, _ = _prepare(sch, target, m, n, k)
    return benchmark_function(run, warmup_iters, bench_iters, sync_cuda=False)


def verify_correctness(
    sch: Schedule | tvm.IRModule,
    target: TargetLike = "llvm",
    m: int = 1024,
    n: int = 1024,
    k: int = 1024,
    rtol: float = 1e-5,
) -> bool:
    """Whether `sch` writes all of the product to within `rtol * (|A| @ |B|)`, and no further.

    The bound follows the terms of a sum, as rounding does, rather than the sum, which may cancel
    to nothing. The reference is NumPy's, in float64.
    """
    if not 0 <= rtol < math.inf:
        raise ValueError(f"rtol is {rtol}, but must be finite and at least 0")
    run, tensors = _prepare(sch, target, m, n, k)
    a, b = (tensor.numpy().astype(np.float64) for tensor in tensors[:2])
    run()
    c, guard = np.split(tensors[2].numpy(), [m * n])
    is_close = np.abs(c.reshape(m, n) - a @ b) <= rtol * (np.abs(a) @ np.abs(b))
    return bool(is_close.all() and np.isnan(guard).all())

"""Private access to the planners, for the tests and the tuning tools."""

import contextlib
import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_kernels._native import _core, call

_REFERENCE_H100 = -1


class Candidate(NamedTuple):
    """A configuration and the time that the cost model predicts for it."""

    config: str
    microseconds: float


class Case(NamedTuple):
    """A product, its operands' leading dimensions, the GPU's `memory_speed`, a configuration."""

    m: int
    n: int
    k: int
    a_pitch: int
    b_pitch: int
    memory_speed: float
    config: str


class Work(NamedTuple):
    """A range of K blocks of one cluster tile, and the worker that computes it."""

    worker: int
    batch: int
    row: int
    column: int
    first_block: int
    block_count: int
    first_slot: int
    slot_count: int
    contributes: int


def _ask(name: str, extents: tuple[int, int, int, int], *args: object) -> list[str]:
    text = ctypes.c_char_p()
    call(name, (ctypes.c_int64 * 4)(*extents), *args, ctypes.byref(text))
    return (text.value or b"").decode().splitlines()


def _alignment(pitch: int) -> int:
    """Of half-precision rows as TMA reads them; those that it cannot read are copied first."""
    return math.gcd(2 * pitch, 128) if pitch % 8 == 0 and pitch > 64 else 128


@contextlib.contextmanager
def forced(family: str, config: str = "", **settings: int) -> Iterator[None]:
    """Overrides a family's planner for this thread, which autograd's own threads do not follow.

    "gemm" takes a `config` such as "pingpong_128x192_5 cluster=2x1". "attention" takes `consumers`,
    the forward kernel's warpgroups, or the `splits` of the keys in decoding. "norm" takes `general`
    (1 for the packed kernels, 2 for the strided), `threads` for each row, `rows` for each block,
    and the backward's `stages` and `blocks`.

    A setting that a problem cannot run with becomes the nearest that it can.
    """
    text = " ".join([config, *(f"{name}={value}" for name, value in settings.items())])
    call("tk_private_force", family.encode(), text.encode())
    try:
        yield
    finally:
        call("tk_private_force", family.encode(), b"")


def candidates(
    m: int,
    n: int,
    k: int,
    *,
    batch: int = 1,
    pitches: tuple[int, int] | None = None,
    are_k_major: bool = True,
    extra_passes: int = 0,
    gpu: int = _REFERENCE_H100,
) -> list[Candidate]:
    """What the planner considers, fastest first. The default device needs no GPU.

    `pitches` are the operands' leading dimensions in elements, by default `k`. Only K-major ones
    may have tiles that are trimmed or transposed.
    """
    alignments = map(_alignment, pitches or (k, k))
    options = *alignments, extra_passes, are_k_major and batch == 1, gpu
    lines = _ask("tk_private_rank_gemm", (m, n, k, batch), *options)
    return [Candidate(config, float(time)) for time, config in (s.split(" ", 1) for s in lines)]


def schedule(m: int, n: int, k: int, config: str, *, batch: int = 1) -> list[Work]:
    """The work of a persistent configuration on an H100, in each worker's order."""
    lines = _ask("tk_private_gemm_schedule", (m, n, k, batch), config.encode())
    return [Work(*map(int, line.split())) for line in lines]


def memory_speed(gpu: int) -> float:
    """Over an H100's."""
    call("tk_private_memory_speed", gpu, ctypes.byref(speed := ctypes.c_double()))
    return speed.value


def costs() -> NDArray[np.float64]:
    """The cost model's constants, in the order of their declaration."""
    values = np.empty(_core().tk_private_gemm_costs(None))
    _core().tk_private_gemm_costs(values.ctypes)
    return values


def predict(cases: Sequence[Case], cost_sets: NDArray[np.float64]) -> NDArray[np.float64]:
    """Microseconds on an H100's SMs: a row per case, and a column per row of `cost_sets`."""
    lines = (
        f"{m} {n} {k} {_alignment(a_pitch)} {_alignment(b_pitch)} {speed} {config}\n"
        for m, n, k, a_pitch, b_pitch, speed, config in cases
    )
    sets = np.ascontiguousarray(cost_sets)
    times = np.empty((len(cases), len(sets)))
    call("tk_private_predict_gemm", "".join(lines).encode(), sets.ctypes, len(sets), times.ctypes)
    return times

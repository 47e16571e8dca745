"""Private access to the Hopper GEMM's planner, for the tests and the tuning tools."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import NamedTuple

from torch_kernels._native import _core

_REFERENCE_H100 = -1


class Candidate(NamedTuple):
    """A configuration and the time that the cost model predicts for it."""

    config: str
    microseconds: float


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


def _call(name: str, *args: object) -> None:
    core = _core()
    if getattr(core, name)(*args) != 0:
        core.tk_last_error.restype = ctypes.c_char_p
        raise ValueError(core.tk_last_error().decode())


def _ask(name: str, extents: tuple[int, int, int, int], *args: object) -> list[str]:
    text = ctypes.c_char_p()
    _call(name, (ctypes.c_int64 * 4)(*extents), *args, ctypes.byref(text))
    return (text.value or b"").decode().splitlines()


@contextlib.contextmanager
def forced(config: str) -> Iterator[None]:
    """Makes this thread's Hopper GEMMs use `config`, such as "pingpong_128x192 cluster=2x1"."""
    _call("tk_private_force_gemm", config.encode())
    try:
        yield
    finally:
        _call("tk_private_force_gemm", None)


def candidates(
    m: int, n: int, k: int, *, batch: int = 1, extra_passes: int = 0, gpu: int = _REFERENCE_H100
) -> list[Candidate]:
    """What the planner considers, fastest first. The default device needs no GPU."""
    lines = _ask("tk_private_rank_gemm", (m, n, k, batch), extra_passes, gpu)
    return [Candidate(config, float(time)) for time, config in (s.split(" ", 1) for s in lines)]


def schedule(m: int, n: int, k: int, config: str, *, batch: int = 1) -> list[Work]:
    """The work of a persistent configuration on an H100, in each worker's order."""
    lines = _ask("tk_private_gemm_schedule", (m, n, k, batch), config.encode())
    return [Work(*map(int, line.split())) for line in lines]

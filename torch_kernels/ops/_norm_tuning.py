"""Private control of the norms' launches, for the tests and the tuning tools."""

import contextlib
import ctypes
from collections.abc import Iterator

from torch_kernels._tuning import _call

_KERNELS = ("one_pass", "packed", "strided")


@contextlib.contextmanager
def forced(
    kernel: str = "one_pass", *, threads: int = 0, rows: int = 0, stages: int = 0, blocks: int = 0
) -> Iterator[None]:
    """Overrides the planner for this thread, which autograd's own threads do not follow.

    A value that a problem cannot run with becomes the nearest that it can, and 0 is the planner's.

    Args:
        kernel: The fastest kind to consider: "one_pass", "packed" or "strided".
        threads: For each row.
        rows: For each block.
        stages: The depth of the one-pass backward's ring.
        blocks: The size of its grid.
    """
    overrides = (ctypes.c_int32 * 5)(_KERNELS.index(kernel), threads, rows, stages, blocks)
    _call("tk_private_force_norm", overrides)
    try:
        yield
    finally:
        _call("tk_private_force_norm", None)

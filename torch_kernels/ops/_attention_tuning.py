"""Private control of the attention kernels' launches, for the tests and the tuning tools."""

import contextlib
from collections.abc import Iterator

from torch_kernels._native import _core


@contextlib.contextmanager
def forced(*, consumers: int = 0, splits: int = 0) -> Iterator[None]:
    """Overrides the planner for this thread, which autograd's own threads do not follow.

    A value that a problem cannot run with becomes the nearest that it can, and 0 is the planner's.

    Args:
        consumers: The forward kernel's warpgroups, 2 or 3. Few queries then run that kernel too.
        splits: Of the keys, in the decoding kernel.
    """
    force = _core().tk_private_force_attention
    force(consumers, splits)
    try:
        yield
    finally:
        force(0, 0)

"""Keeps TVM's pool of CPU threads from hanging a forked process, such as a DataLoader's worker."""

import functools
import os


@functools.cache
def guard_later_forks() -> None:
    """To be called before code that may start the pool."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_bypass_pool)


def _bypass_pool() -> None:
    # The child has the pool, but not its threads. TVM reads this before each parallel loop.
    os.environ["TVM_NUM_THREADS"] = "1"

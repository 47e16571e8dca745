"""A kernel that keeps some SMs to itself, as NCCL's do while they overlap a backward pass."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

# It gives up after 20 s, so that a call that waits for the whole GPU cannot hang.
_SOURCE = """
extern "C" __global__ void hold(volatile int* started, volatile int* released) {
  started[blockIdx.x] = 1;
  for (int naps = 0; naps < 200000 && !*released; ++naps) __nanosleep(100000);
}
"""


@functools.cache
def _kernel() -> tuple[Any, int]:
    shared_bytes = torch.cuda.get_device_properties().shared_memory_per_block_optin
    kernel = torch.cuda._compile_kernel(_SOURCE, "hold")
    kernel.set_shared_memory_config(shared_bytes)
    return kernel, shared_bytes


@contextlib.contextmanager
def held_sms(count: int) -> Iterator[None]:
    """Run each kernel once before: loading one waits for the whole GPU."""
    kernel, shared_bytes = _kernel()
    started, released = (torch.zeros(n, dtype=torch.int32).pin_memory() for n in (count, 1))
    stream = torch.cuda.Stream()
    kernel((count, 1, 1), (1, 1, 1), [started, released], shared_bytes, stream)
    try:
        while not started.all() and not stream.query():
            pass
        yield
        if stream.query():
            raise RuntimeError("the SMs were not held to the end")
    finally:
        released.fill_(1)
        stream.synchronize()

"""The roofline model."""

import math
from dataclasses import dataclass

from torch_kernels.benchmark._entry import BenchmarkEntry


@dataclass(frozen=True)
class Roofline:
    """A device's two ceilings at one dtype."""

    flops_per_second: float
    bytes_per_second: float

    def __post_init__(self) -> None:
        for name, rate in vars(self).items():
            if not (isinstance(rate, int | float) and 0 < rate < math.inf):
                raise ValueError(f"{name} is {rate!r}, but must be a positive number")

    @property
    def ridge(self) -> float:
        """The FLOPs per byte from which the matrix rate is the lower ceiling."""
        return self.flops_per_second / self.bytes_per_second

    def is_memory_bound(self, entry: BenchmarkEntry) -> bool:
        return entry.flops < self.ridge * entry.bytes_moved

    def share(self, entry: BenchmarkEntry) -> float:
        """The least time that the ceilings allow for the entry's work, over the time it took."""
        seconds = max(
            entry.flops / self.flops_per_second, entry.bytes_moved / self.bytes_per_second
        )
        return 1000 * seconds / entry.latency_ms

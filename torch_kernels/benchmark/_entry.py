"""One measurement."""

import math
import numbers
import reprlib
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, timezone

# The variant that is PyTorch's own kernel, and the one that is our op with no backend named.
BASELINE = "pytorch_eager"
OURS = "torch_kernels"

REAL_FIELDS = ("latency_ms", "throughput", "memory_mb", "baseline_ms")
_COUNT_FIELDS = ("flops", "bytes_moved")
_TEXT_FIELDS = ("module_name", "test_name", "hardware", "timestamp", "variant", "dtype", "kernel")
_OPTIONAL_FIELDS = ("throughput", "memory_mb", "baseline_ms", "timestamp")


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def speedup(baseline_ms: float, latency_ms: float) -> float:
    return baseline_ms / latency_ms if latency_ms else math.nan


@dataclass
class BenchmarkEntry:
    """One measurement. `measure` also fills in the fields after `timestamp`.

    Attributes:
        module_name: The op, model or group of cases.
        test_name: The case, such as a shape.
        hardware: The device's name.
        latency_ms: The time of one call.
        throughput: Items per second, in a unit of your choice.
        memory_mb: The memory that the call used.
        timestamp: In ISO 8601. None if unknown.
        variant: Which of the raced implementations this is.
        dtype: The inputs' dtype, such as "bfloat16".
        kernel: The kernel and configuration that ran last.
        baseline_ms: The peer's time in the same race.
        flops: The matrix arithmetic of one call.
        bytes_moved: The size of one call's inputs and outputs.
    """

    module_name: str
    test_name: str
    hardware: str
    latency_ms: float
    throughput: float | None = None
    memory_mb: float | None = None
    timestamp: str | None = field(default_factory=_now)
    _: KW_ONLY
    variant: str = ""
    dtype: str = ""
    kernel: str = ""
    baseline_ms: float | None = None
    flops: int = 0
    bytes_moved: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.timestamp, datetime):
            self.timestamp = self.timestamp.isoformat()
        # NumPy's scalars become Python's, which JSON can hold.
        self._convert(_TEXT_FIELDS, str, str, "text")
        self._convert(REAL_FIELDS, numbers.Real, float, "a number")
        self._convert(_COUNT_FIELDS, numbers.Integral, int, "an integer")

    def _convert(self, names: tuple[str, ...], accepted: type, stored: type, needs: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is None and name in _OPTIONAL_FIELDS:
                continue
            if isinstance(value, bool) or not isinstance(value, accepted):
                raise TypeError(f"{name} is {reprlib.repr(value)}, but must be {needs}")
            if stored is not str and stored(value) < 0:
                raise ValueError(f"{name} is {value}, but must not be negative")
            setattr(self, name, stored(value))

    @property
    def speedup(self) -> float:
        """The peer's time over this one. NaN if there was no peer."""
        return math.nan if self.baseline_ms is None else speedup(self.baseline_ms, self.latency_ms)

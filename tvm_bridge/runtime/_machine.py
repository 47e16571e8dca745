"""What a compiled model needs of the machine that runs it. Imports no torch."""

import dataclasses
import platform
from collections.abc import Sequence
from pathlib import Path

import tvm

_CPU_INFO = Path("/proc/cpuinfo")


@dataclasses.dataclass(frozen=True)
class Machine:
    """`gpu` is an architecture such as "sm_90", or None for a model that runs on the CPU."""

    processor: str
    cpu_features: Sequence[str]
    gpu: str | None

    def check(self) -> None:
        """Raises where the model's code would crash the process or fail to launch."""
        if self.processor != platform.machine():
            raise RuntimeError(
                f"the model was compiled for {self.processor}, but this is {platform.machine()}"
            )
        if missing := _missing_cpu_features(self.cpu_features):
            raise RuntimeError(
                f"the model was compiled for a CPU with {', '.join(missing)}, which this one "
                "lacks. Compile it here, or for a target with an older `mcpu`."
            )
        if self.gpu is not None and not tvm.cuda().exist:
            raise RuntimeError(
                f"the model was compiled for a CUDA GPU ({self.gpu}), but TVM finds none here. "
                'Compile it with target="llvm" to run it on the CPU.'
            )

    def check_gpu(self, index: int) -> None:
        assert self.gpu is not None
        found = gpu_architecture(index)
        ours, theirs = compute_capability(self.gpu), compute_capability(found)
        # Machine code runs on later GPUs of the same major version only.
        if ours // 10 != theirs // 10 or ours > theirs:
            raise RuntimeError(f"the model was compiled for {self.gpu}, but GPU {index} is {found}")


def gpu_architecture(index: int) -> str:
    return f"sm_{tvm.cuda(index).compute_version.replace('.', '')}"


def compute_capability(architecture: str) -> int:
    """90 for "sm_90" and "sm_90a"."""
    return int("".join(filter(str.isdigit, architecture)))


def _missing_cpu_features(features: Sequence[str]) -> list[str]:
    if not features or not _CPU_INFO.exists():
        return []
    present = set(_CPU_INFO.read_text().split())
    return [feature for feature in features if feature not in present]

"""A kernel's device code, and the way from its compiled host code back to Python."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm_ffi

# Saved host code calls it with a name, the blocks, the threads of one, and the arguments.
LAUNCH = "tvm_bridge.launch"
POINTER = "pointer"

# Takes the same, with each address as an int and each scalar as a NumPy number.
Launcher = Callable[[str, int, int, Sequence[Any]], None]


@dataclasses.dataclass(frozen=True)
class DeviceCode:
    """
    Attributes:
        source: OpenCL C.
        signatures: For each of its kernels, each parameter's dtype or `POINTER`.
        architecture: For ROCm, one such as "gfx942".
        code_object: For ROCm, the compiled source in Base64.
    """

    source: str
    signatures: Mapping[str, Sequence[str]]
    architecture: str | None = None
    code_object: str = ""

    @classmethod
    def among(cls, fields: Mapping[str, Any]) -> "DeviceCode | None":
        return cls(**fields["device_code"]) if "device_code" in fields else None

    def to_json(self) -> dict[str, Any]:
        return {"device_code": dataclasses.asdict(self)}

    @contextlib.contextmanager
    def launched_by(self, launcher: Launcher) -> Iterator[None]:
        """Gives it the launches that this thread's host code makes."""
        token = _RUNNING.set((self, launcher))
        try:
            yield
        finally:
            _RUNNING.reset(token)


_RUNNING = contextvars.ContextVar[tuple[DeviceCode, Launcher]]("running")


def _launch(name: str, blocks: int, threads: int, *values: Any) -> None:
    code, launcher = _RUNNING.get()
    arguments = [
        (value.value if value else 0) if dtype == POINTER else np.dtype(dtype).type(value)
        for dtype, value in zip(code.signatures[name], values, strict=True)
    ]
    launcher(str(name), blocks, threads, arguments)


tvm_ffi.register_global_func(LAUNCH, _launch, override=True)

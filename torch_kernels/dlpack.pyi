"""The ops of torch_kernels on any library's DLPack CUDA tensors, without torch."""

import enum
from typing import Any, Protocol, TypeAlias, TypeVar, final

class _Tensor(Protocol):
    def __dlpack__(self, *, stream: Any = ...) -> Any: ...
    def __dlpack_device__(self) -> tuple[Any, int]: ...

class _StreamObject(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...

_Stream: TypeAlias = int | _StreamObject | None

# A result has the type of the first tensor, unless that library has no from_dlpack: then it is
# an Array.
_T = TypeVar("_T", bound=_Tensor)

@final
class Array:
    """A result in GPU memory. Pass it to any from_dlpack."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

class Activation(enum.IntEnum):
    NONE = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    SILU = 4

def gemm(
    a: _T,
    b: _Tensor,
    c: _Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: object = None,
    *,
    stream: _Stream = None,
) -> _T:
    """`alpha * (a @ b) + beta * c`, with NumPy's batching and a broadcast `c`."""

def linear(
    x: _T,
    weight: _Tensor,
    bias: _Tensor | None = None,
    residual: _Tensor | None = None,
    activation: int = 0,
    *,
    stream: _Stream = None,
) -> _T:
    """`activation(x @ weight.T + bias) + residual`, where `activation` is an `Activation`."""

def gelu(x: _T, approximate: bool = False, *, stream: _Stream = None) -> _T:
    """GELU: the tanh form if `approximate`, else the erf form."""

def synchronize() -> None:
    """Waits for every queued op, and lets go of their inputs."""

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

def mlp(
    x: _T,
    w1: _Tensor,
    b1: _Tensor | None,
    w2: _Tensor,
    b2: _Tensor | None,
    residual: _Tensor | None = None,
    activation: int = 1,
    *,
    stream: _Stream = None,
) -> _T:
    """`activation(x @ w1.T + b1) @ w2.T + b2 + residual`, by default with GELU."""

def gated_mlp(
    x: _T,
    w_gate: _Tensor,
    w_up: _Tensor,
    w_down: _Tensor,
    residual: _Tensor | None = None,
    activation: int = 4,
    *,
    stream: _Stream = None,
) -> _T:
    """`(activation(x @ w_gate.T) * (x @ w_up.T)) @ w_down.T + residual`, by default with SiLU."""

def multi_linear_2(
    x: _T,
    weight0: _Tensor,
    weight1: _Tensor,
    bias0: _Tensor | None = None,
    bias1: _Tensor | None = None,
    *,
    stream: _Stream = None,
) -> tuple[_T, _T]:
    """`x @ weight.T + bias` for two layers."""

def multi_linear_3(
    x: _T,
    weight0: _Tensor,
    weight1: _Tensor,
    weight2: _Tensor,
    bias0: _Tensor | None = None,
    bias1: _Tensor | None = None,
    bias2: _Tensor | None = None,
    *,
    stream: _Stream = None,
) -> tuple[_T, _T, _T]:
    """`x @ weight.T + bias` for three layers."""

def multi_linear_4(
    x: _T,
    weight0: _Tensor,
    weight1: _Tensor,
    weight2: _Tensor,
    weight3: _Tensor,
    bias0: _Tensor | None = None,
    bias1: _Tensor | None = None,
    bias2: _Tensor | None = None,
    bias3: _Tensor | None = None,
    *,
    stream: _Stream = None,
) -> tuple[_T, _T, _T, _T]:
    """`x @ weight.T + bias` for four layers."""

def linear_cross_entropy(
    x: _T,
    weight: _Tensor,
    target: _Tensor,
    bias: _Tensor | None = None,
    ignore_index: int = -100,
    reduction: int = 1,
    label_smoothing: float = 0.0,
    out_dtype: object = None,
    *,
    stream: _Stream = None,
) -> _T:
    """The cross entropy of `x @ weight.T + bias`. `reduction` is 0 (none), 1 (mean) or 2 (sum)."""

def layer_norm(
    x: _T,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    dims: int = 1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    *,
    stream: _Stream = None,
) -> _T:
    """LayerNorm over the last `dims` dimensions, scaled by `weight + weight_offset`."""

def rms_norm(
    x: _T,
    weight: _Tensor | None,
    dims: int,
    eps: float,
    weight_offset: float = 0.0,
    *,
    stream: _Stream = None,
) -> _T:
    """RMSNorm over the last `dims` dimensions, scaled by `weight + weight_offset`."""

def add_layer_norm(
    x: _T,
    residual: _Tensor,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    dims: int = 1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    *,
    stream: _Stream = None,
) -> tuple[_T, _T]:
    """`layer_norm(x + residual, ...)` and `x + residual`."""

def add_rms_norm(
    x: _T,
    residual: _Tensor,
    weight: _Tensor | None,
    dims: int,
    eps: float,
    weight_offset: float = 0.0,
    *,
    stream: _Stream = None,
) -> tuple[_T, _T]:
    """`rms_norm(x + residual, ...)` and `x + residual`."""

def rope(
    q: _T,
    k: _Tensor,
    cos: _Tensor,
    sin: _Tensor,
    interleaved: bool = False,
    *,
    stream: _Stream = None,
) -> tuple[_T, _T]:
    """`q` and `k` with their first `cos.shape[-1]` features rotated."""

def attention(
    q: _T,
    k: _Tensor,
    v: _Tensor,
    attn_mask: _Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    key_lengths: _Tensor | None = None,
    window_left: int = -1,
    window_right: int = -1,
    lower_right: bool = False,
    *,
    stream: _Stream = None,
) -> _T:
    """Attention over `(batch, heads, seq, head_dim)` tensors. `dropout_p` must be 0."""

def multi_head_attention(
    q: _T,
    k: _Tensor,
    v: _Tensor,
    heads: int,
    key_heads: int,
    attn_mask: _Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    key_lengths: _Tensor | None = None,
    window_left: int = -1,
    window_right: int = -1,
    lower_right: bool = False,
    *,
    stream: _Stream = None,
) -> _T:
    """Attention over `(batch, seq, heads * head_dim)` tensors."""

def grouped_gemm(
    a: _T,
    b: _Tensor,
    offsets: _Tensor,
    bias: _Tensor | None = None,
    activation: int = 0,
    *,
    stream: _Stream = None,
) -> _T:
    """`activation(a[rows] @ b[group] + bias[group])`, where `offsets` has each group's end row."""

def scaled_gemm(
    a: _T,
    b: _Tensor,
    scale_a: _Tensor,
    scale_b: _Tensor,
    bias: _Tensor | None = None,
    out_dtype: object = None,
    *,
    stream: _Stream = None,
) -> _T:
    """`(a @ b) * scale_a * scale_b + bias` of float8_e4m3fn operands, by default in bfloat16."""

def quantize(x: _T, per_row: bool = True, *, stream: _Stream = None) -> tuple[_T, _T]:
    """`x / scale` in float8_e4m3fn, and that float32 scale: one for each row, or one for all."""

def conv2d(
    x: _T,
    weight: _Tensor,
    bias: _Tensor | None = None,
    residual: _Tensor | None = None,
    stride_h: int = 1,
    stride_w: int = 1,
    padding_h: int = 0,
    padding_w: int = 0,
    dilation_h: int = 1,
    dilation_w: int = 1,
    groups: int = 1,
    activation: int = 0,
    residual_first: bool = False,
    *,
    stream: _Stream = None,
) -> _T:
    """`activation(convolution + bias) + residual`, for x of `(batch, channels, height, width)`."""

def batch_norm(
    x: _T,
    running_mean: _Tensor,
    running_var: _Tensor,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    eps: float = 1e-5,
    activation: int = 0,
    *,
    stream: _Stream = None,
) -> _T:
    """Batch norm of `(batch, channels, ...)` by the given statistics, then the activation."""

def synchronize() -> None:
    """Waits for every queued op, and lets go of their inputs."""

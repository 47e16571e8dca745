"""Bad arguments raise an error that names the op and the argument."""

import pytest
import torch

import torch_kernels
from tests.op_table import GELU, Maker
from tests.support import c_api

K = torch.ops.Kernels
LOSS = "linear_cross_entropy"


def _scaled(t, depth=4, scales=()):
    a, b = (t(rows, 4, dtype=torch.float8_e4m3fn) for rows in (4, depth))
    return a, b, t(*scales, dtype=t.wide), t(dtype=t.wide)


# name: (op, its arguments, what the message must mention)
BAD_SHAPES = {
    "inner sizes": ("gemm", lambda t: (t(4, 5), t(6, 7)), ("5", "6")),
    "batches": ("gemm", lambda t: (t(2, 4, 4), t(3, 4, 4)), ("2", "3")),
    "scalar operand": ("gemm", lambda t: (t(), t(4, 4)), ("a",)),
    "c too wide": ("gemm", lambda t: (t(4, 4), t(4, 4), t(4, 5)), ("c", "5")),
    "c adds a batch": ("gemm", lambda t: (t(4, 4), t(4, 4), t(2, 4, 4)), ("c", "2")),
    "c widens a column": ("gemm", lambda t: (t(2, 4, 4), t(4, 1), t(7)), ("c", "7")),
    "features": ("linear", lambda t: (t(4, 5), t(6, 7)), ("weight", "7")),
    "batched weight": ("linear", lambda t: (t(4, 4), t(2, 4, 4)), ("weight",)),
    "bias": ("linear", lambda t: (t(4, 4), t(6, 4), t(5)), ("bias", "5")),
    "bias widens a column": ("linear", lambda t: (t(4), t(1, 4), t(5)), ("bias", "5")),
    "residual": ("linear", lambda t: (t(4, 4), t(4, 4), None, t(3, 4, 4)), ("residual", "3")),
    "activation": ("linear", lambda t: (t(4, 4), t(4, 4), None, None, 9), ("activation", "9")),
    "no activation": ("_activation_backward", lambda t: (t(4), t(4), 0), ("activation", "0")),
    "w2": ("mlp", lambda t: (t(4, 4), t(6, 4), None, t(4, 5), None), ("w2", "5")),
    "b1": ("mlp", lambda t: (t(4, 4), t(6, 4), t(5), t(4, 6), None), ("b1", "5")),
    "w_up": ("gated_mlp", lambda t: (t(4, 4), t(6, 4), t(5, 4), t(4, 6)), ("w_up", "5")),
    "second weight": ("multi_linear_2", lambda t: (t(4, 4), t(6, 4), t(6, 5)), ("weight1", "5")),
    "targets": (LOSS, lambda t: (t(4, 4), t(6, 4), t.targets(6, 3)), ("target", "3")),
    "soft targets": (LOSS, lambda t: (t(4, 4), t(6, 4), t(4)), ("target", "bfloat16")),
    "group depth": ("grouped_gemm", lambda t: (t(4, 5), t(2, 6, 7), t.targets(4, 2)), ("b", "5")),
    "one matrix": ("grouped_gemm", lambda t: (t(4, 5), t(5, 7), t.targets(4, 5)), ("b", "groups")),
    "offsets": ("grouped_gemm", lambda t: (t(4, 5), t(2, 5, 7), t.targets(4, 3)), ("offsets", "3")),
    "FP8 depth": ("scaled_gemm", lambda t: _scaled(t, depth=5), ("b", "5")),
    "row scales": ("scaled_gemm", lambda t: _scaled(t, scales=(3, 1)), ("scale_a", "3")),
    "channels": ("conv2d", lambda t: (t(1, 3, 5, 5), t(4, 2, 3, 3)), ("weight", "3")),
    "window": ("conv2d", lambda t: (t(1, 3, 1, 5), t(4, 3, 3, 3)), ("x", "height")),
    "image residual": (
        "conv2d",
        lambda t: (t(1, 3, 5, 5), t(4, 3, 3, 3), None, t(2, 4, 3, 3)),
        ("residual", "2"),
    ),
    "running_var": ("batch_norm", lambda t: (t(2, 3, 4), t(3), t(4)), ("running_var", "4")),
}
BAD_CALLS = BAD_SHAPES | {
    "real offsets": ("grouped_gemm", lambda t: (t(4, 5), t(2, 5, 7), t(2)), ("offsets", "int32")),
    "unquantised": ("scaled_gemm", lambda t: (t(4, 4), *_scaled(t)[1:]), ("a", "float8_e4m3fn")),
    "half scale": ("scaled_gemm", lambda t: (*_scaled(t)[:3], t()), ("scale_b", "float32")),
    "quantised twice": ("quantize", lambda t: _scaled(t)[:1], ("x", "float8_e4m3fn")),
    "stride": ("conv2d", lambda t: (t(1, 1, 5, 5), t(1, 1, 3, 3), None, None, 0), ("stride_h",)),
    "statistics dtype": (
        "batch_norm",
        lambda t: (t(2, 3), t(3).double(), t(3)),
        ("running_mean", "float64"),
    ),
    "w_down dtype": (
        "gated_mlp",
        lambda t: (t(4, 4), t(6, 4), t(6, 4), t(4, 6).float()),
        ("w_down", "float32"),
    ),
    "vector w2": ("mlp", lambda t: (t(4, 4), t(6, 4), None, t(6), None), ("w2",)),
    "smoothing": (
        LOSS,
        lambda t: (t(4, 4), t(6, 4), t.targets(6, 4), None, -100, 1, 2.0),
        ("label_smoothing", "2"),
    ),
    "operand dtypes": ("gemm", lambda t: (t(4, 4), t(4, 4).float()), ("b", "float32")),
    "integers": ("gemm", lambda t: (t(4, 4).int(), t(4, 4).int()), ("a", "int32")),
    "out_dtype": ("gemm", lambda t: (t(4, 4), t(4, 4), None, 1, 1, torch.half), ("out_dtype",)),
    "bias dtype": ("linear", lambda t: (t(4, 4), t(4, 4), t(4).float()), ("bias", "float32")),
    "gelu of integers": ("gelu", lambda t: (t(4).long(),), ("x", "int64")),
    "grad shape": ("_activation_backward", lambda t: (t(3), t(4), GELU), ("3", "4")),
}


BAD_CALLS |= {
    f"{name}, {backend}": (f"gemm_{backend}", *rest)
    for name, (op, *rest) in BAD_CALLS.items()
    for backend in ("triton", "cutile")
    if op == "gemm"
}
BAD_CALLS |= {
    f"attention: {name}": (
        "flash_attention",
        lambda t, shapes=shapes: [t(*s) for s in shapes],
        words,
    )
    for name, shapes, words in [
        ("rank", [(2, 4, 8)] * 3, ("q", "batch")),
        ("head size", [(1, 1, 4, 257)] * 3, ("q", "257", "256")),
        ("key width", [(1, 1, 4, 8), (1, 1, 4, 16), (1, 1, 4, 16)], ("k", "16")),
        ("batch", [(2, 1, 4, 8), (3, 1, 4, 8), (3, 1, 4, 8)], ("k", "3")),
        ("heads", [(1, 4, 4, 8), (1, 3, 4, 8), (1, 3, 4, 8)], ("k", "3", "4")),
        ("values", [(1, 1, 4, 8), (1, 1, 5, 8), (1, 1, 6, 8)], ("v", "5", "6")),
    ]
}
BAD_CALLS |= {
    f"multi-head attention: {name}": (
        "multi_head_attention",
        lambda t, shapes=shapes, heads=heads: (*(t(*s) for s in shapes), *heads),
        words,
    )
    for name, shapes, heads, words in [
        ("rank", [(1, 2, 4, 8)] * 3, (2, 2), ("q", "batch")),
        ("no heads", [(1, 4, 8)] * 3, (2, 0), ("key_heads", "0")),
        ("split head", [(1, 4, 8), (1, 4, 8), (1, 4, 9)], (2, 2), ("v", "9", "2")),
        ("key width", [(1, 4, 16)] * 3, (2, 1), ("k", "16")),
    ]
}
BAD_CALLS["attention: dtypes"] = (
    "flash_attention",
    lambda t: (t(1, 1, 4, 8), t(1, 1, 4, 8), t(1, 1, 4, 8).float()),
    ("v", "float32"),
)


@pytest.mark.parametrize("name", BAD_CALLS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_bad_call_is_explained(name, mode, device):
    op, make_args, mentions = BAD_CALLS[name]
    args = make_args(Maker(device, torch.bfloat16))
    with mode(), pytest.raises(RuntimeError, match=op) as error:
        getattr(K, op)(*args)
    for word in mentions:
        error.match(rf"\b{word}\b")


@pytest.mark.parametrize("name", BAD_SHAPES)
def test_shape_inference_rejects_what_the_core_rejects(name):
    op, make_args, _ = BAD_SHAPES[name]
    args = make_args(Maker("meta", torch.bfloat16))
    with pytest.raises(RuntimeError):
        getattr(K, op)(*args)


def test_unknown_names_list_the_choices():
    x = torch.ones(4, 4)
    with pytest.raises(ValueError, match=r"linear: activation is 'tanh'.*'gelu_tanh', 'relu'"):
        torch_kernels.linear(x, x, activation="tanh")
    with pytest.raises(ValueError, match="gelu: approximate is True, but must be 'none' or 'tanh'"):
        torch_kernels.gelu(x, True)
    with pytest.raises(ValueError, match="Linear: activation is 'swish'"):
        torch_kernels.nn.Linear(4, 4, activation="swish")
    with pytest.raises(ValueError, match="approximate is 'erf'"):
        torch_kernels.nn.GELU("erf")
    with pytest.raises(ValueError, match=r"linear_cross_entropy: reduction is 'max'.*'none'"):
        torch_kernels.linear_cross_entropy(x, x, x[0].long(), reduction="max")


def test_an_output_with_overlapping_rows_is_refused():
    x = torch.zeros(16, 16)
    with pytest.raises(
        RuntimeError, match=r"gemm: out has stride 8 in dimension 0, but needs more"
    ):
        c_api.run_into(torch.zeros(256).as_strided((16, 16), (8, 1)), "gemm", x, x)

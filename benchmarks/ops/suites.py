"""The groups of `python -m benchmarks`, in the order of the docs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.harness.case import Case
from benchmarks.ops import attention, family, layers, workloads
from torch_kernels.benchmark import Workload

DTYPES = ("bfloat16", "float16")
HOST = "host"
MEMORY = "sdpa_memory"


@dataclass(frozen=True)
class Suite:
    """One row of the docs' tables.

    Attributes:
        title: Its name there.
        peer: What it is raced against, in Markdown.
        cases: Given the group's name, makes workloads that race one peer in each of `DTYPES`.
        backend: The one to ask for by name, if any.
        in_chart: Whether it is among the headline figures.
        races: Cases with several peers, in bfloat16 alone. These take the place of `cases`.
    """

    title: str
    peer: str
    cases: Callable[[str], list[Workload]] = lambda group: []
    backend: str | None = None
    in_chart: bool = True
    races: Sequence[Case] = ()

    @property
    def dtypes(self) -> tuple[str, ...]:
        return DTYPES[:1] if self.races else DTYPES

    def labels(self, group: str) -> list[str]:
        return [case.label for case in self.races or self.cases(group)]


_Cases = Callable[[str], list[Workload]]

_SHAPES = workloads.load_shapes()
_DENSE = _SHAPES["model"] + _SHAPES["square"]
# The cost model is never fitted to these.
_RANDOM = workloads.random_shapes(30, seed=0)
_FLASH = "PyTorch's FlashAttention-2"


def _each(
    make: Callable[[str, workloads.Shape], Workload], shapes: list[workloads.Shape]
) -> _Cases:
    return lambda group: [make(group, shape) for shape in shapes]


def _backward(group: str) -> list[Workload]:
    return [case for shape in _DENSE for case in workloads.backward(group, shape)]


def _attention(*, backward: bool) -> _Cases:
    return lambda group: [
        case
        for shape in _SHAPES["attention"]
        for case in workloads.attention(group, shape, backward=backward)
    ]


def _races(peer: str, title: str, cases: Iterable[Case], *, in_chart: bool = True) -> Suite:
    return Suite(title, peer, in_chart=in_chart, races=list(cases))


_layer = partial(_races, "the faster of eager and Inductor")
_sdpa = partial(_races, "the fastest SDPA backend")


def _grouped(title: str, *, backward: bool) -> Suite:
    cases = (family.grouped(shape, backward=backward) for shape in _SHAPES["grouped"])
    return _races("PyTorch's grouped GEMM", title, cases, in_chart=not backward)


def _batch_norm(title: str, layout: torch.memory_format) -> Suite:
    shapes = dict.fromkeys(map(family.conv_output, _SHAPES["resnet"]))
    cases = (family.batch_norm(shape, layout) for shape in shapes)
    return _layer(title, cases, in_chart=layout == torch.channels_last)


def _dense(*, backward: bool) -> list[Case]:
    shapes = _SHAPES["attention"]
    return [case for shape in shapes for case in attention.dense(shape, backward=backward)]


def _padded(*, backward: bool) -> list[Case]:
    shapes = _SHAPES["attention_padded"]
    return [case for shape in shapes for case in attention.padded(shape, backward=backward)]


def _norms(*, backward: bool) -> list[Case]:
    return [
        layers.norm(name, shape, backward=backward)
        for name in ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")
        for shape in _SHAPES["norm"]
    ]


_QKV = [
    *(layers.qkv(shape, backward=b) for shape in _SHAPES["qkv"] for b in (False, True)),
    *(layers.qkv(shape, backward=False) for shape in _SHAPES["qkv_decode"]),
]

_PRODUCTS = {
    "forward": Suite("Model and square shapes", "cuBLAS", _each(workloads.forward, _DENSE)),
    "backward": Suite("Their backward products", "cuBLAS", _backward),
    "odd": Suite("Odd shapes", "cuBLAS on padded copies", _each(workloads.odd, _SHAPES["odd"])),
    "decode": Suite("Decode shapes", "cuBLAS", _each(workloads.forward, _SHAPES["decode"])),
    "random": Suite("Random shapes", "cuBLAS", _each(workloads.forward, _RANDOM)),
    "linear_gelu": Suite(
        "Linear + bias + erf GELU",
        "eager PyTorch",
        _each(workloads.linear_gelu, _SHAPES["linear_gelu"]),
    ),
}

_LAYERS = {
    "gelu": Suite("GELU", "a plain stream", workloads.gelu, in_chart=False),
    "gelu_mlp": _layer("GELU MLP, fwd+bwd", map(layers.gelu_mlp, _SHAPES["gelu_mlp"])),
    "swiglu_mlp": _layer("SwiGLU MLP, fwd+bwd", map(layers.swiglu_mlp, _SHAPES["swiglu_mlp"])),
    "qkv": _layer("Q, K and V projections", _QKV, in_chart=False),
    "norm": _layer("Norms, fwd", _norms(backward=False), in_chart=False),
    "norm_training": _layer("Norms, fwd+bwd", _norms(backward=True)),
    "rope": _layer("Rotary embedding", map(layers.rope, _SHAPES["rope"]), in_chart=False),
    "loss": _layer("Head and loss, fwd+bwd", map(layers.loss, _SHAPES["loss"])),
}

_ATTENTION = {
    "sdpa": _sdpa("Attention, fwd", _dense(backward=False)),
    "sdpa_training": _sdpa("Attention, fwd+bwd", _dense(backward=True)),
    "sdpa_padded": _sdpa("Padded attention, fwd", _padded(backward=False)),
    "sdpa_padded_training": _sdpa("Padded attention, fwd+bwd", _padded(backward=True)),
    "sdpa_decode": _sdpa("Decoding attention", map(attention.decode, _SHAPES["attention_decode"])),
    # It has no peer, so it is in no summary.
    MEMORY: _sdpa(
        "Attention's memory", attention.memory(_SHAPES["attention_memory"]), in_chart=False
    ),
}

_EXPERTS_AND_VISION = {
    "grouped": _grouped("Grouped GEMM, fwd", backward=False),
    "grouped_training": _grouped("Grouped GEMM, fwd+bwd", backward=True),
    "fp8": _races(
        "PyTorch's FP8 GEMM",
        "FP8 GEMM with row scales",
        map(family.fp8, _SHAPES["fp8"] + _SHAPES["model"]),
    ),
    "conv": _races(
        "the faster of cuDNN and Inductor",
        "Convolution + bias + ReLU",
        map(family.conv, _SHAPES["resnet"]),
    ),
    "batch_norm": _batch_norm("Batch norm + ReLU, fwd+bwd", torch.channels_last),
    "batch_norm_contiguous": _batch_norm(
        "Contiguous batch norm + ReLU, fwd+bwd", torch.contiguous_format
    ),
}

_PYTHON_KERNELS = {
    "triton_gemm": Suite("Triton GEMM", "cuBLAS", _each(workloads.gemm, _DENSE), "triton"),
    "cutile_gemm": Suite("cuTile GEMM", "cuBLAS", _each(workloads.gemm, _DENSE), "cutile"),
    "attention": Suite("Triton attention, fwd", _FLASH, _attention(backward=False), "triton"),
    "attention_training": Suite(
        "Triton attention, fwd+bwd", _FLASH, _attention(backward=True), "triton"
    ),
}

FAMILIES = {
    "Matrix products": _PRODUCTS,
    "Fused layers": _LAYERS,
    "Attention": _ATTENTION,
    "Grouped and FP8 products, convolution and batch norm": _EXPERTS_AND_VISION,
    "Triton and cuTile": _PYTHON_KERNELS,
    # Timed without a graph, so it has no workloads.
    "Host time": {HOST: Suite("Host time per call", "`F.linear`", in_chart=False)},
}
SUITES = {group: suite for suites in FAMILIES.values() for group, suite in suites.items()}

"""The groups of `python -m benchmarks`, in the order of the docs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from benchmarks.ops import attention, family, layers, workloads
from torch_kernels.benchmark import Workload

DTYPES = ("bfloat16", "float16")
HOST = "host"
MEMORY = "sdpa_memory"


@dataclass(frozen=True)
class Suite:
    """One table of the docs.

    Attributes:
        title: Its heading.
        peer: What it is raced against, in Markdown.
        cases: Makes its workloads, given the group's name.
        backend: The one to ask for by name, if any.
        in_readme: Whether it is among the headline figures.
        layer_cases: For a fused layer, these take the place of `cases`.
        attention_cases: And these do for `torch_kernels.attention`.
        family_cases: And these for grouped and FP8 products, convolution and batch norm.
    """

    title: str
    peer: str
    cases: Callable[[str], list[Workload]]
    backend: str | None = None
    in_readme: bool = True
    layer_cases: Sequence[layers.LayerCase] = ()
    attention_cases: Sequence[attention.AttentionCase] = ()
    family_cases: Sequence[family.FamilyCase] = ()

    @property
    def has_variants(self) -> bool:
        """Whether a case has an entry for each of its peers."""
        return bool(self.layer_cases or self.attention_cases or self.family_cases)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return DTYPES[:1] if self.has_variants else DTYPES

    def labels(self, group: str) -> list[str]:
        cases = self.layer_cases or self.attention_cases or self.family_cases or self.cases(group)
        return [case.label for case in cases]


_Cases = Callable[[str], list[Workload]]

_SHAPES = workloads.load_shapes()
_DENSE = _SHAPES["model"] + _SHAPES["square"]
# The cost model is never fitted to these.
_RANDOM = workloads.random_shapes(30, seed=0)
_FLASH = "PyTorch's FlashAttention-2"
_EAGER_OR_INDUCTOR = "the faster of eager and Inductor"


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


def _layer(title: str, cases: Iterable[layers.LayerCase], *, in_readme: bool = True) -> Suite:
    return Suite(
        title, _EAGER_OR_INDUCTOR, lambda group: [], in_readme=in_readme, layer_cases=list(cases)
    )


def _sdpa(title: str, cases: Iterable[attention.AttentionCase], *, in_readme: bool = True) -> Suite:
    peer = "the fastest SDPA backend"
    return Suite(title, peer, lambda group: [], in_readme=in_readme, attention_cases=list(cases))


def _family(
    title: str, peer: str, cases: Iterable[family.FamilyCase], *, in_readme: bool = True
) -> Suite:
    return Suite(title, peer, lambda group: [], in_readme=in_readme, family_cases=list(cases))


def _grouped(title: str, *, backward: bool) -> Suite:
    cases = (family.grouped(shape, backward=backward) for shape in _SHAPES["grouped"])
    return _family(title, "PyTorch's grouped GEMM", cases, in_readme=not backward)


def _batch_norm(title: str, layout: torch.memory_format) -> Suite:
    shapes = dict.fromkeys(map(family.conv_output, _SHAPES["resnet"]))
    cases = (family.batch_norm(shape, layout) for shape in shapes)
    return _family(title, _EAGER_OR_INDUCTOR, cases, in_readme=layout == torch.channels_last)


def _dense(*, backward: bool) -> list[attention.AttentionCase]:
    shapes = _SHAPES["attention"]
    return [case for shape in shapes for case in attention.dense(shape, backward=backward)]


def _padded(*, backward: bool) -> list[attention.AttentionCase]:
    shapes = _SHAPES["attention_padded"]
    return [case for shape in shapes for case in attention.padded(shape, backward=backward)]


def _norms(*, backward: bool) -> list[layers.LayerCase]:
    return [
        layers.norm(name, shape, backward=backward)
        for name in ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")
        for shape in _SHAPES["norm"]
    ]


_QKV = [
    *(layers.qkv(shape, backward=b) for shape in _SHAPES["qkv"] for b in (False, True)),
    *(layers.qkv(shape, backward=False) for shape in _SHAPES["qkv_decode"]),
]

SUITES = {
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
    "gelu": Suite("GELU", "a plain stream", workloads.gelu, in_readme=False),
    "gelu_mlp": _layer("GELU MLP, fwd+bwd", map(layers.gelu_mlp, _SHAPES["gelu_mlp"])),
    "swiglu_mlp": _layer("SwiGLU MLP, fwd+bwd", map(layers.swiglu_mlp, _SHAPES["swiglu_mlp"])),
    "qkv": _layer("Q, K and V projections", _QKV, in_readme=False),
    "norm": _layer("Norms, fwd", _norms(backward=False), in_readme=False),
    "norm_training": _layer("Norms, fwd+bwd", _norms(backward=True)),
    "rope": _layer("Rotary embedding", map(layers.rope, _SHAPES["rope"]), in_readme=False),
    "loss": _layer("Head and loss, fwd+bwd", map(layers.loss, _SHAPES["loss"])),
    "sdpa": _sdpa("Attention, fwd", _dense(backward=False)),
    "sdpa_training": _sdpa("Attention, fwd+bwd", _dense(backward=True)),
    "sdpa_padded": _sdpa("Padded attention, fwd", _padded(backward=False)),
    "sdpa_padded_training": _sdpa("Padded attention, fwd+bwd", _padded(backward=True)),
    "sdpa_decode": _sdpa("Decoding attention", map(attention.decode, _SHAPES["attention_decode"])),
    # It has no peer, so it is in no summary.
    MEMORY: _sdpa(
        "Attention's memory", attention.memory(_SHAPES["attention_memory"]), in_readme=False
    ),
    "grouped": _grouped("Grouped GEMM, fwd", backward=False),
    "grouped_training": _grouped("Grouped GEMM, fwd+bwd", backward=True),
    "fp8": _family(
        "FP8 GEMM with row scales",
        "PyTorch's FP8 GEMM",
        map(family.fp8, _SHAPES["fp8"] + _SHAPES["model"]),
    ),
    "conv": _family(
        "Convolution + bias + ReLU",
        "the faster of cuDNN and Inductor",
        map(family.conv, _SHAPES["resnet"]),
    ),
    "batch_norm": _batch_norm("Batch norm + ReLU, fwd+bwd", torch.channels_last),
    "batch_norm_contiguous": _batch_norm(
        "Contiguous batch norm + ReLU, fwd+bwd", torch.contiguous_format
    ),
    "triton_gemm": Suite("Triton GEMM", "cuBLAS", _each(workloads.gemm, _DENSE), "triton"),
    "cutile_gemm": Suite("cuTile GEMM", "cuBLAS", _each(workloads.gemm, _DENSE), "cutile"),
    "attention": Suite("Triton attention, fwd", _FLASH, _attention(backward=False), "triton"),
    "attention_training": Suite(
        "Triton attention, fwd+bwd", _FLASH, _attention(backward=True), "triton"
    ),
    # Timed without a graph, so it has no workloads.
    HOST: Suite("Host time per call", "`F.linear`", lambda group: [], in_readme=False),
}

"""The groups of `python -m benchmarks`, in the order of the docs."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import workloads
from torch_kernels.benchmark import Workload

DTYPES = ("bfloat16", "float16")
HOST = "host"


@dataclass(frozen=True)
class Suite:
    """One table of the docs.

    Attributes:
        title: Its heading.
        peer: What it is raced against, in Markdown.
        cases: Makes its workloads, given the group's name.
        backend: The one to ask for by name, if any.
        in_readme: Whether it is among the headline figures.
    """

    title: str
    peer: str
    cases: Callable[[str], list[Workload]]
    backend: str | None = None
    in_readme: bool = True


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
    "triton_gemm": Suite("Triton GEMM", "cuBLAS", _each(workloads.gemm, _DENSE), "triton"),
    "cutile_gemm": Suite("cuTile GEMM", "cuBLAS", _each(workloads.gemm, _DENSE), "cutile"),
    "attention": Suite("Triton attention, fwd", _FLASH, _attention(backward=False), "triton"),
    "attention_training": Suite(
        "Triton attention, fwd+bwd", _FLASH, _attention(backward=True), "triton"
    ),
    # Timed without a graph, so it has no workloads.
    HOST: Suite("Host time per call", "`F.linear`", lambda group: [], in_readme=False),
}

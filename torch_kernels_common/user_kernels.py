"""How tvm_bridge hands users' kernels to ort_bridge, as neither imports the other.

Each compiled function is `int f(const int64_t* words)`, and returns 0 unless memory ran out. The
words are the stream, the scratch memory, the call's `scalars`, and for each input and then each
output its address, those of ten temporaries, and its sizes.

A plan reads only the inputs' sizes, and writes its answer in place of scratch memory: whether the
fast version may run, whether the kernel may report an error, and how many words of scratch memory
it needs; then for each output whether it must be zeroed, how many temporaries it needs, and its
sizes. A temporary has 8 bytes for each element. The first word of scratch memory starts as
zero, and ends as the report that `tvm_bridge.runtime._errors.read_report` reads.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# The overloads that `as_op` registered, by their names.
OPS: dict[str, Any] = {}


class TracedCall(NamedTuple):
    """Its tensors are fake. `arguments` has the defaults too."""

    op: Any
    arguments: Sequence[Any]
    outputs: Sequence[Any]


class Operand(NamedTuple):
    """A contiguous tensor. None is a dynamic size."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]


class Functions(NamedTuple):
    plan: str
    fast: str
    general: str


class NativeCall(NamedTuple):
    """
    Attributes:
        inputs: Their dtypes are the kernel's, which `precision` may make other than the op's.
        errors: The message for each site, with fields such as `{value}` and `{x.shape}`.
        functions: By device, "cpu" or "cuda".
    """

    name: str
    scalars: Sequence[int]
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    errors: Sequence[str]
    functions: Mapping[str, Functions]


class NativeCode(NamedTuple):
    """`files` has object files and CUDA source, by their names."""

    calls: Sequence[NativeCall]
    files: Mapping[str, bytes]

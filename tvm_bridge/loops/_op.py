"""A kernel as a PyTorch op."""

import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_kernels_common.user_kernels import OPS, NativeCode, TracedCall
from tvm_bridge.loops._compiled import shapes_and_scalars, values_of
from tvm_bridge.loops._expressions import Expr, evaluate
from tvm_bridge.loops._op_gradient import register_gradient
from tvm_bridge.loops._statements import Block, Loop, Store, loads_in, stores_in
from tvm_bridge.loops._variant import Variant
from tvm_bridge.runtime._torch_op import output_functions, qualified_name, register_op

if TYPE_CHECKING:
    from tvm_bridge.loops._kernel import Kernel

_FIRST_STORES = weakref.WeakKeyDictionary[Variant, dict[str, list[Expr] | None]]()


@dataclasses.dataclass(frozen=True)
class KernelOp:
    """Such an op has one as its attribute `python_kernel`, by which both bridges know it."""

    kernel: "Kernel"
    inputs: Sequence[str]
    outputs: Sequence[str]

    def in_order(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The kernel's arguments."""
        named = dict(zip((*self.inputs, *self.outputs), (*inputs, *outputs), strict=True))
        return [named[name] for name in self.kernel._source.parameters]

    def variant_for(self, values: Sequence[Any]) -> Variant:
        """For the kernel's arguments in a traced graph."""
        if any(isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) for x in values):
            raise NotImplementedError(
                "a kernel's scalars must be constants; read a size from .shape"
            )
        stand_ins = [
            torch.empty([1] * x.ndim, dtype=x.dtype) if isinstance(x, Tensor) else x for x in values
        ]
        return self.kernel._variant(self.kernel._describe(stand_ins, {}).parameters)

    @staticmethod
    def compile_calls(calls: Sequence[TracedCall], *, with_cuda: bool) -> NativeCode:
        """For a runtime without TVM. The calls may be of any such ops."""
        from tvm_bridge.loops.native._compile import compile_calls

        return compile_calls(calls, with_cuda=with_cuda)

    def write(self, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        with torch.no_grad():
            call = self.kernel._describe(self.in_order(inputs, outputs), {})
            variant = self.kernel._variant(call.parameters)
            for name, output in zip(self.outputs, outputs, strict=True):
                if not is_overwritten(variant, name, shapes_and_scalars(call)):
                    output.zero_()
            self.kernel._run(variant, call)


def register(kernel: "Kernel", name: str, outputs: Any, backward: Callable[..., Any] | None) -> Any:
    source, name = kernel._source, qualified_name("as_op", name)
    descriptions = output_functions("as_op", outputs)
    if len(descriptions) != len(source.written):
        raise ValueError(
            f"as_op: {source.name} stores to {', '.join(source.written)}, so outputs needs "
            f"{len(source.written)} functions, but has {len(descriptions)}"
        )
    inputs = [each for each in source.parameters if each not in source.written]
    # A Scalar stays the int, float or bool that it was given as.
    kinds = {
        x: "Tensor" if x in source.tensors else source.annotated_type(x) or "Scalar" for x in inputs
    }
    if "Tensor" not in kinds.values():
        raise ValueError(
            f"as_op: {source.name} needs a tensor that it only reads, as the op's input"
        )
    kernel_op = KernelOp(kernel, inputs, source.written)
    from_the_last = (source.signature.parameters[each].default for each in reversed(inputs))
    defaults = list(itertools.takewhile(_fits_a_schema, from_the_last))[::-1]
    op = register_op(name, kinds, descriptions, kernel_op.write, backward, defaults)
    op.default.python_kernel, OPS[name] = kernel_op, op.default
    if backward is None:
        register_gradient(name, kernel_op, list(kinds.values()), descriptions)
    return op


def _fits_a_schema(default: Any) -> bool:
    return type(default) in (bool, int, float) and math.isfinite(default)


def as_traced(values: Sequence[Any]) -> list[Any]:
    """The scalars, and the shapes that the tensors had. A size that data decides is None."""
    return [tuple(map(traced_size, x.shape)) if isinstance(x, Tensor) else x for x in values]


def traced_size(length: Any) -> int | None:
    hint = length.node.hint if isinstance(length, torch.SymInt) else length
    return None if hint is None else int(hint)


def is_overwritten(variant: Variant, tensor: str, values: Sequence[Any]) -> bool:
    """Whether every element is stored before any is read, given the shapes and the scalars."""
    remembered = _FIRST_STORES.setdefault(variant, {})
    if tensor not in remembered:
        remembered[tensor] = first_stores(variant, tensor)
    extents = remembered[tensor]
    if extents is None:
        return False
    parameters = variant.program.parameters
    known = values_of({leaf for extent in extents for leaf in extent.leaves}, parameters, values)
    shape = values[[each.name for each in parameters].index(tensor)]
    return [evaluate(extent, known) for extent in extents] == list(shape)


def first_stores(variant: Variant, tensor: str) -> list[Expr] | None:
    """The extents of the box that its first use fills, if that is a plain nest of stores."""

    def uses(elements: Sequence[Expr]) -> list[Expr]:
        return [element for element in elements if element.tensor == tensor]

    block: Block = variant.program.body
    extents: dict[Expr, Expr] = {}
    while first := next((x for x in block if uses(stores_in([x]) + loads_in([x]))), None):
        if isinstance(first, Loop) and first.extent.is_static and first.extent.is_invariant:
            if not extents and len(set(uses(stores_in([first]) + loads_in([first])))) > 1:
                return None
            block, extents[first.counter] = first.body, first.extent
        elif isinstance(first, Store) and not uses(loads_in([first])):
            indices = first.element.args
            is_box = len(indices) == len(extents) and set(indices) == extents.keys()
            return [extents[index] for index in indices] if is_box else None
        else:
            break
    return None

"""Gives a kernel's op the gradient that is derived from its loops, as a second op."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tvm_bridge.loops._arguments import Array, Call, describe_call
from tvm_bridge.loops._compiled import Interface, Workspace
from tvm_bridge.loops._statements import Program
from tvm_bridge.loops._variant import Variant
from tvm_bridge.loops.frontend._hints import Hints
from tvm_bridge.loops.gradients._derive import derive
from tvm_bridge.loops.gradients._outputs import refusal
from tvm_bridge.runtime._torch_op import Output

if TYPE_CHECKING:
    from tvm_bridge.loops._op import KernelOp

# No parameter of a Python function can have this name.
_RESULT = "input.grad"
_DERIVED = weakref.WeakKeyDictionary[Variant, dict[Any, Variant]]()


class _Derived(Variant):
    """The kernel's hints and passes are for its own loops, so it has none."""

    def __init__(self, forward: Variant, program: Program) -> None:
        self.source, self.has_constants = forward.source, forward.has_constants
        self.program, self._hints, self._passes = program, Hints(), ()
        self.compiled, self.tuned = {}, {}

    def interface(self, workspace: Workspace) -> Interface:
        return dataclasses.replace(super().interface(workspace), written=(_RESULT,))


def prepare(
    op: "KernelOp", position: int, inputs: Sequence[Any], grads: Sequence[Tensor], used: list[str]
) -> tuple[Variant, Call]:
    """The call that fills its last argument with the gradient of the input at `position`."""
    kernel, source, tensor = op.kernel, op.kernel._source, inputs[position]
    named = dict(zip(op.inputs, inputs, strict=True))
    converted = describe_call(source.name, named, (), (kernel.settings.precision.input, None))
    values = op.in_order([x.value if type(x) is Array else x for x in converted.values], grads)
    # Several nests may add to it, and half precision is to be rounded once.
    result = tensor.new_zeros(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32))
    named = dict(zip((*source.parameters, _RESULT), (*values, result), strict=True))
    call = describe_call(source.name, named, [_RESULT], (None, None))

    forward, last = kernel._variant(call.parameters[:-1]), call.parameters[-1]
    variants, key = _DERIVED.setdefault(forward, {}), (position, last, *used)
    if key not in variants:
        program = derive(forward.program, source, op.inputs[position], used, last)
        variants[key] = _Derived(forward, program)
    return variants[key], call


def register_gradient(
    name: str, op: "KernelOp", kinds: Sequence[str], descriptions: Sequence[Output]
) -> None:
    """`kinds` has the type of each input in a schema."""
    kernel, source, count = op.kernel, op.kernel._source, len(op.inputs)

    def gradient(position: int, *args: Any) -> Tensor:
        inputs, grads = args[:count], list(args[count:])
        used = [output for output, grad in zip(op.outputs, grads, strict=True) if grad is not None]
        with torch.no_grad():
            for index, describe in enumerate(descriptions):
                if grads[index] is None:
                    model = describe(*inputs)
                    grads[index] = inputs[position].new_empty(model.shape, dtype=model.dtype)
            variant, call = prepare(op, position, inputs, grads, used)
            kernel._run(variant, call)
        result: Tensor = call.values[-1].value
        return result.to(inputs[position].dtype)

    def refuse_second_order(ctx: Any, grad: Tensor) -> None:
        raise refusal(source, source.definition.lineno, "a second derivative is asked for")

    declared = [*kinds, *["Tensor?"] * len(descriptions)]
    schema = f"(int position, {', '.join(f'{x} arg{i}' for i, x in enumerate(declared))}) -> Tensor"
    private_name = f"{name.replace('::', '::_')}_derived_gradient"
    definition = torch.library.custom_op(private_name, gradient, mutates_args=(), schema=schema)
    definition.register_fake(lambda position, *args: args[position].new_empty(args[position].shape))
    definition.register_autograd(refuse_second_order)

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        # Zeros for an unused output would cost time, and make NaN of an infinite derivative.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        ctx.scalars = [None if isinstance(x, Tensor) else x for x in inputs]
        ctx.constants = kernel._constants()

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.constants != kernel._constants():
            reason = "a number that it takes from outside has changed since the call"
            raise refusal(source, source.definition.lineno, reason)
        inputs = [
            y if x is None else x for x, y in zip(ctx.saved_tensors, ctx.scalars, strict=True)
        ]
        has_any = any(grad is not None for grad in grads)
        return tuple(
            definition(position, *inputs, *grads) if is_needed and has_any else None
            for position, is_needed in enumerate(ctx.needs_input_grad)
        )

    torch.library.register_autograd(name, backward, setup_context=save)

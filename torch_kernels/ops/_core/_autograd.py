"""The kernel on the Autograd key, shared by all ops.

It runs on every call outside `inference_mode`, so it is written for host time.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_kernels._torch_compat import (
    DispatchKey,
    DispatchKeySet,
    after_autograd_keyset,
    any_requires_grad,
    are_functorch_transforms_active,
    dispatch_keys,
    without_autocast,
)
from torch_kernels.ops._core._row import Row
from torch_kernels.ops._core._sharding import has_dtensor, run_sharded

Gradients = tuple[Tensor | None, ...]


class Derivative(NamedTuple):
    """How to differentiate an op with our own kernels.

    `forward(ctx, keyset, *args)` runs the op, or its `_forward` row, with
    `Row.redispatch(keyset, ...)` and saves what `backward` needs. `ctx.needs_input_grad` counts
    `keyset`, and may lack trailing arguments.

    `backward(ctx, needs, *grads)` gets one flag per argument and returns the gradients of those up
    to the last tensor. Autograd sums them over broadcast dimensions and casts them. Grad mode is
    on only under `create_graph=True`. A saved intermediate has no history and would then give a
    silently wrong second order, so a formula that reads one uses `differentiate_reference`.

    `beats_reference(*args)` tells whether eager calls use this derivative even where the op has no
    kernel: because it saves less than PyTorch's autograd would, or because `backward` launches one
    of our kernels there and must give the gradients of a compiled graph.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Gradients]
    beats_reference: Callable[..., bool] | None = None


def always(*args: Any) -> bool:
    """The `beats_reference` of a derivative that saves memory on every device."""
    return True


def differentiate_reference(
    reference: Callable[..., Any], args: Sequence[Any], needs: Sequence[bool], *grads: Tensor
) -> Gradients:
    """The gradients of `reference(*args)`; in grad mode, as functions of `args` and `grads`."""
    with torch.enable_grad(), without_autocast():
        # Aliases keep the derivatives partial when one argument is, or derives from, another.
        args = [arg.view_as(arg) if need else arg for arg, need in zip(args, needs, strict=True)]
        outputs = reference(*args)
    wanted = [arg for arg, need in zip(args, needs, strict=True) if need]
    found = iter(torch.autograd.grad(outputs, wanted, grads, create_graph=torch.is_grad_enabled()))
    return tuple(next(found) if need else None for need in needs)


def release_saved_tensors(ctx: Any) -> None:
    """Lets a backward formula free what was saved before it returns, unless the graph is kept."""
    if not torch.compiler.is_compiling():  # Compiled autograd cannot trace the call.
        ctx.maybe_clear_saved_tensors()


def is_differentiating(*args: Any) -> bool:
    """Whether any kind of autodiff, or a `torch.func` transform, follows a call on `args`."""
    return (torch.is_grad_enabled() and any_requires_grad(*args)) or is_transformed()


def is_transformed() -> bool:
    """Whether forward-mode autodiff or a `torch.func` transform is active."""
    return forward_ad._current_level >= 0 or are_functorch_transforms_active()


def is_traced(tensor: Tensor) -> bool:
    """Whether `tensor` stands for a real one, as fake tensors and other subclasses do."""
    return has_tracing_keys(dispatch_keys(tensor))


def has_tracing_keys(keyset: DispatchKeySet) -> bool:
    return (
        keyset.has(DispatchKey.Python)
        or keyset.has(DispatchKey.Functionalize)
        or keyset.has(DispatchKey.Meta)
    )


def _make_apply(row: Row, **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of a new autograd Function with `methods`."""
    op_name: str = row.op.name()

    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"{op_name} cannot follow a forward_ad.dual_level that is opened inside a compiled "
            "function. Use torch.func.jvp there."
        )

    function: Any = type(
        op_name.replace("::", "_").title().replace("_", ""),
        (torch.autograd.Function,),
        {name: staticmethod(method) for name, method in (methods | {"jvp": jvp}).items()},
    )
    # The C++ `apply`. Function.apply only adds work for torch.func, which never gets here.
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def _with_gradients(row: Row, derivative: Derivative | None) -> Callable[..., Any]:
    """A function of `(keyset, *args)` that runs the op and records it for backward."""
    if derivative is None:
        return lambda keyset, *args: row.reference(*args)
    parameter_count = len(row.op._schema.arguments)

    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        needs = ctx.needs_input_grad[1:]
        needs += (False,) * (parameter_count - len(needs))
        gradients = derivative.backward(ctx, needs, *grads)
        return None, *gradients, *[None] * (parameter_count - len(gradients))

    return _make_apply(row, forward=derivative.forward, backward=backward)


def make_autograd_kernel(row: Row, derivative: Derivative | None) -> Callable[..., Any]:
    """Routes a call to our kernel and derivative, or to the reference under PyTorch's autograd."""
    reference, fallback, redispatch, check = row.reference, row.fallback, row.redispatch, row.check
    is_grad_enabled = torch.is_grad_enabled
    with_gradients = _with_gradients(row, derivative)
    beats_reference = derivative.beats_reference if derivative else None
    # A compiled graph opens its dual levels behind forward_ad's back. A Function still notices.
    refusing_tangents = _make_apply(row, forward=lambda ctx, *args: redispatch(*args))

    # Per kind of call: the keyset to redispatch with, or None to ask the core each time. A call
    # that goes down unasked is still checked, and reaches the reference if no kernel serves it.
    # The first answer stays, because checkpointing needs a repeated call to save the same tensors.
    routes: dict[tuple[int, torch.dtype, int], DispatchKeySet | None] = {}

    def kernel(keyset: DispatchKeySet, *args: Any) -> Any:
        # Our Functions have no tangents, and torch.func cannot see through them.
        if forward_ad._current_level >= 0 or are_functorch_transforms_active():
            return reference(*args)

        needs_gradients = is_grad_enabled() and any_requires_grad(*args)
        first = args[0]
        kind = (keyset.raw_repr(), first.dtype, first.get_device())
        below = routes.get(kind)
        if below is None:
            if has_tracing_keys(keyset):
                if has_dtensor(args):
                    return run_sharded(row, args)
                # A traced graph keeps the op whole, wherever it is going to run.
                run = with_gradients if needs_gradients else refusing_tangents
                return run(keyset & after_autograd_keyset, *args)
            if not check(*args):
                routes.setdefault(kind, None)
                if not needs_gradients:
                    return fallback(*args)
                if not (beats_reference and beats_reference(*args)):
                    return reference(*args)
            below = keyset & after_autograd_keyset
            routes.setdefault(kind, below)
        return with_gradients(below, *args) if needs_gradients else redispatch(below, *args)

    return kernel

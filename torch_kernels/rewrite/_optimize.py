"""`optimize`: which forwards of a model to replace, and by what."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from torch_kernels.ops.fp8_linear import Precision, check_precision
from torch_kernels.rewrite._optimize_options import check_options, without_cuda_graphs
from torch_kernels.rewrite._optimize_transformers import flagged_t5_attentions, generators

if TYPE_CHECKING:
    from torch_kernels.rewrite._backend import Backend

Model = TypeVar("Model", bound=nn.Module)


def optimize(
    model: Model, *, fused_loss: bool = False, precision: Precision | None = None, **options: Any
) -> Model:
    """Compiles `model` in place, onto our kernels wherever they are at least as fast.

    Only this instance's `forward` is replaced: its class, parameters, hooks and state dict stay.
    The first call compiles, and warns if nothing was replaced.

    Args:
        model: Any module. It is also the result.
        fused_loss: For a transformers language model. Given `labels`, it then computes its loss
            without forming the logits, and returns `logits=None`.
        precision: With `"fp8"`, calls under `torch.no_grad()` round the inputs and the weights of
            linear layers to FP8. That changes the results by more than any other rewrite.
        options: Those of `torch.compile`: `mode`, `dynamic`, `fullgraph` and `options`.
    """
    # Here, so that `import torch_kernels` does not wait for the pass.
    from torch_kernels.rewrite._backend import Backend

    check_precision("optimize", precision)
    return optimize_with(model, Backend(precision=precision), fused_loss=fused_loss, **options)


def optimize_with(
    model: Model, backend: "Backend", /, *, fused_loss: bool = False, **options: Any
) -> Model:
    """`optimize`, with a backend whose findings the caller can read."""
    for module, name, value in _changes(model, backend, fused_loss, options, must_report=True):
        vars(module)[name] = value
    return model


@contextlib.contextmanager
def optimized_with(
    model: Model, backend: "Backend", /, *, fused_loss: bool = False, **options: Any
) -> Iterator[Model]:
    """`optimize_with` until the block ends, and with no warning that nothing was replaced."""
    changes = _changes(model, backend, fused_loss, options, must_report=False)
    before = [(module, name, vars(module).get(name)) for module, name, _ in changes]
    before += [(module, "gradient_checkpointing", True) for module in flagged_t5_attentions(model)]
    try:
        for module, name, value in changes:
            vars(module)[name] = value
        yield model
    finally:
        for module, name, value in before:
            vars(module).pop(name, None)
            if value is not None:
                vars(module)[name] = value


def _changes(
    model: nn.Module,
    backend: "Backend",
    fused_loss: bool,
    options: dict[str, Any],
    *,
    must_report: bool,
) -> list[tuple[nn.Module, str, Any]]:
    """The instance attributes to set, so that every way into the model is compiled."""
    from torch_kernels.rewrite._fused_loss import FusedLoss
    from torch_kernels.rewrite._optimize_forward import (
        Compilation,
        OptimizedForward,
        get_compiled_call,
    )

    check_options(options)
    root = _unwrap(model)
    compilation = Compilation(backend, must_report)
    loss = FusedLoss(root) if fused_loss else None
    forwards = {root: OptimizedForward(root, compilation, options, loss)}
    changes: list[tuple[nn.Module, str, Any]] = []
    for generator in generators(root):
        forwards.setdefault(generator, OptimizedForward(generator, compilation, options))
        if generator.config.is_encoder_decoder:
            # generate() calls the encoder itself, and keeps its output while the decoder runs.
            encoder = generator.get_encoder()
            forward = OptimizedForward(encoder, compilation, without_cuda_graphs(options))
            forwards.setdefault(encoder, forward)
        compiled_call = functools.partial(get_compiled_call, generator, precision=backend.precision)
        changes.append((generator, "get_compiled_call", compiled_call))
    return changes + [(module, "forward", forward) for module, forward in forwards.items()]


def _unwrap(model: nn.Module) -> nn.Module:
    """The module that does the work. PEFT's `generate` never calls the wrapper's forward."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize: model is a {type(model).__name__}, but must be an nn.Module")
    if "_orig_mod" in model._modules or model._compiled_call_impl is not None:
        raise ValueError(
            "optimize: model is already compiled, and that backend would take the place of ours. "
            "Call optimize instead of torch.compile; it takes the same options."
        )
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrap(model.module)
    if isinstance(model, nn.DataParallel):
        raise TypeError("optimize: nn.DataParallel is not supported; use DistributedDataParallel")
    if (peft := sys.modules.get("peft")) is not None:
        if isinstance(model, peft.PeftModel):
            return _unwrap(model.get_base_model())
        if isinstance(model, peft.PeftMixedModel):
            return _unwrap(model.base_model.model)
    if type(model).forward is nn.Module.forward and "forward" not in vars(model):
        raise TypeError(
            f"optimize: {type(model).__name__} has no forward. Optimise the modules that you call."
        )
    return model

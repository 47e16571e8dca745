"""`optimize`: which calls of a model to replace, and by what."""

import functools
import sys
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from torch_kernels.frontend.optimize._binding import (
    COPIERS,
    BoundFunction,
    InstanceMethod,
    methods_of,
    set_method,
)
from torch_kernels.frontend.optimize._options import check_options, without_cuda_graphs
from torch_kernels.frontend.transformers._models import generators
from torch_kernels.ops.fp8.linear import Precision, check_precision

if TYPE_CHECKING:
    from torch_kernels.frontend.optimize._runner import Runner
    from torch_kernels.rewrite._backend import Backend

Model = TypeVar("Model")

# The attributes of a module that `optimize`, or the first call after it, may set.
ATTRIBUTES = (
    "forward",
    "_compiled_call_impl",
    "__jit_ignored_attributes__",
    "generate",
    "get_compiled_call",
    "gradient_checkpointing",
    *COPIERS,
)


def optimize(
    model: Model,
    *,
    fused_loss: bool = False,
    precision: Precision | None = None,
    skip_padding: bool | None = None,
    **options: Any,
) -> Model:
    """Compiles `model` in place, onto our kernels wherever they are at least as fast.

    Its `forward` becomes one graph. A caller that goes around it, by another method or to a
    submodule, gets compiled layers. The class, parameters, hooks and state dict stay. The first
    call compiles, and warns if nothing was replaced.

    Args:
        model: Any module, or a pipeline that holds modules. It is also the result.
        fused_loss: For a transformers language model. Given `labels` in training mode, it then
            computes its loss without forming the logits, and returns `logits=None`.
        precision: With `"fp8"`, linear layers round their operands to FP8; in training only the
            large ones. That changes the results by more than any other rewrite.
        skip_padding: By default padded tokens are not computed wherever no result can show that.
            True skips them also where results would, which are then zeros, and False nowhere.
        options: Those of `torch.compile`: `mode`, `dynamic`, `fullgraph` and `options`.
    """
    # Here, so that `import torch_kernels` does not wait for the pass.
    from torch_kernels.rewrite._backend import Backend
    from torch_kernels.rewrite.padding._skipping import check_skip_padding

    check_precision("optimize", precision)
    check_skip_padding("optimize", skip_padding)
    backend = Backend(precision=precision, skips_padding=skip_padding)
    return optimize_with(model, backend, fused_loss=fused_loss, **options)


def optimize_with(
    model: Model,
    backend: "Backend",
    must_report: bool = True,
    /,
    *,
    fused_loss: bool = False,
    **options: Any,
) -> Model:
    """`optimize`, with a backend whose findings the caller can read."""
    from torch_kernels.frontend.optimize._record import Compilation
    from torch_kernels.frontend.optimize._runner import Runner
    from torch_kernels.frontend.transformers._fused_loss import FusedLoss

    check_options(options)
    roots = dict.fromkeys(map(unwrap, modules_in(model, "optimize")))
    compilation = Compilation(backend, must_report, not isinstance(model, nn.Module))
    losses = {root: FusedLoss(root) if fused_loss else None for root in roots}
    for root, loss in losses.items():
        _install(root, Runner(compilation, options, loss))
    return model


def modules_in(model: Any, caller: str) -> list[nn.Module]:
    """A module itself, or those among the attributes of a pipeline."""
    parts = [model] if isinstance(model, nn.Module) else getattr(model, "__dict__", {}).values()
    if modules := [part for part in parts if isinstance(part, nn.Module)]:
        return modules
    raise TypeError(
        f"{caller}: model is a {type(model).__name__}, but must be an nn.Module or a pipeline"
    )


def unwrap(model: nn.Module) -> nn.Module:
    """The module that does the work. PEFT's `generate` never calls the wrapper's forward."""
    from torch_kernels.frontend.optimize._layers import has_forward

    is_ours = isinstance(model._compiled_call_impl, InstanceMethod)
    if "_orig_mod" in model._modules or not (is_ours or model._compiled_call_impl is None):
        raise ValueError(
            "optimize: model is already compiled, and that backend would take the place of ours. "
            "Call optimize instead of torch.compile; it takes the same options."
        )
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    if isinstance(model, nn.DataParallel):
        raise TypeError("optimize: nn.DataParallel is not supported; use DistributedDataParallel")
    if (peft := sys.modules.get("peft")) is not None:
        if isinstance(model, peft.PeftModel):
            return unwrap(model.get_base_model())
        if isinstance(model, peft.PeftMixedModel):
            return unwrap(model.base_model.model)
    if not any(map(has_forward, model.modules())):
        raise TypeError(f"optimize: {type(model).__name__} has no forward, nor has any submodule")
    return model


def _install(root: nn.Module, runner: "Runner") -> None:
    """Sets the instance attributes by which every way into the model is compiled."""
    from torch_kernels.frontend.optimize._forward import OptimizedForward, get_compiled_call
    from torch_kernels.frontend.optimize._generate import OptimizedGenerate
    from torch_kernels.frontend.optimize._layers import has_forward, optimize_layers
    from torch_kernels.frontend.optimize._runner import Runner

    compilation, options = runner.compilation, runner.options
    runners = {root: runner} if has_forward(root) else {}
    # Their callers keep their outputs, while a decoder runs.
    encoders = [module for module in root.modules() if isinstance(module, nn.TransformerEncoder)]
    for generator in generators(root):
        own = runners.setdefault(generator, Runner(compilation, options))
        steps = functools.partial(get_compiled_call, runner=own)
        set_method("get_compiled_call", BoundFunction(steps, generator))
        # Otherwise the model came with a loop of its own.
        if isinstance(vars(generator).get("generate"), OptimizedGenerate | None):
            set_method("generate", OptimizedGenerate(generator, compilation))
        if generator.config.is_encoder_decoder:
            encoders.append(generator.get_encoder())
    for encoder in encoders:
        runners.setdefault(encoder, Runner(compilation, without_cuda_graphs(options)))
    for module, each in runners.items():
        set_method("forward", OptimizedForward(module, each))
    for module in root.modules():
        if "_compiled_call_impl" in methods_of(module):
            del module._compiled_call_impl
    optimize_layers(root, compilation, options)

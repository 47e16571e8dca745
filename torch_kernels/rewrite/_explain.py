"""`explain`: one call of a model, as it is and as `optimize` would run it."""

import inspect
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torch_kernels.ops.fp8_linear import Precision, check_precision
from torch_kernels.rewrite._explain_state import leaving_no_trace, random_states
from torch_kernels.rewrite._explain_values import copied, largest_difference, leaves, numbers_in
from torch_kernels.rewrite._finding import Finding
from torch_kernels.rewrite._optimize import _unwrap, optimized_with
from torch_kernels.rewrite._optimize_options import without_cuda_graphs
from torch_kernels.rewrite._report import Report
from torch_kernels.rewrite._target import Target

if TYPE_CHECKING:
    from torch_kernels.rewrite._backend import Backend
    from torch_kernels.rewrite._optimize_forward import OptimizedForward

# A call's positional and keyword arguments.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Reports what `optimize` replaces in `model(*args, **kwargs)`, and what it leaves and why.

    The report prints as a table. It has the largest difference in the outputs, and for a model on
    a GPU the time and the peak memory before and after. On the CPU it shows what a Hopper GPU
    would get. The call runs under the caller's grad mode and autocast, and changes neither the
    model nor the inputs nor the random generators.

    The keyword `precision` is that of `optimize`, unless the model's forward has one of that name.
    """
    # As in `optimize`, what only compiling needs is imported here.
    from torch_kernels.rewrite._backend import Backend
    from torch_kernels.rewrite._explain_gpu import measure

    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module  # The wrapper would wait for a backward pass.
    inputs = args, kwargs
    gpus = _gpus(model, inputs)
    precision = _take_precision(model, kwargs)
    target, compiler = (Target.DEVICE, "inductor") if gpus else (Target.HOPPER, "eager")
    backend = Backend(target, compiler, precision)
    settings = _earlier_settings(model)
    ours, stock = _optimized_call(model, backend, settings), _stock_call(model)

    with leaving_no_trace(model, gpus):
        states = random_states(gpus)
        expected = numbers_in(stock(copied(inputs)))
        is_random = not torch.equal(states, random_states(gpus))

    with leaving_no_trace(model, gpus):
        actual = numbers_in(ours(copied(inputs)))
        findings = tuple(itertools.chain(*backend.graphs))
        if settings.get("fused_loss") and actual.keys() < expected.keys():  # It formed no logits.
            expected = {path: expected[path] for path in actual}
            findings += (Finding("linear_cross_entropy", "", "fused_loss", None),)
        difference = largest_difference(expected, actual)
        del actual
        report = Report(type(model).__name__, findings, len(backend.graphs), difference)
        if not gpus:
            return report
        time_ms, peak_bytes = measure(stock, ours, inputs, gpus)
    if is_random:
        # Inductor draws other numbers from the same seed, and their effect would hide ours.
        with leaving_no_trace(model, gpus):
            drawing_alike = _optimized_call(model, Backend(target, "eager", precision), settings)
            difference = largest_difference(expected, numbers_in(drawing_alike(copied(inputs))))
    gpu = torch.cuda.get_device_name(gpus[0])
    return Report(report.model, findings, report.graphs, difference, gpu, time_ms, peak_bytes)


def _gpus(model: nn.Module, inputs: Inputs) -> list[torch.device]:
    """Those that the call uses. Raises if the model cannot be called without changing it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain: model is a {type(model).__name__}, but must be an nn.Module")
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("explain: model has lazy parameters. Call it once, to initialise them.")
    given = [leaf for _, leaf in leaves(inputs, "") if isinstance(leaf, Tensor)]
    if any(tensor.is_meta for tensor in given):
        raise ValueError("explain: an input is on the meta device, but the call needs values")
    return list(dict.fromkeys(tensor.device for tensor in tensors + given if tensor.is_cuda))


def _optimized_forwards(model: nn.Module) -> dict[nn.Module, "OptimizedForward"]:
    from torch_kernels.rewrite._optimize_forward import OptimizedForward

    forwards = ((module, vars(module).get("forward")) for module in model.modules())
    return {module: each for module, each in forwards if isinstance(each, OptimizedForward)}


def _earlier_settings(model: nn.Module) -> dict[str, Any]:
    """The keyword arguments with which `model` has been optimised, if it has."""
    root = _optimized_forwards(model).get(_unwrap(model))
    if root is None:
        return {}
    return without_cuda_graphs(root.runner.options) | {"fused_loss": root.runner.loss is not None}


def _take_precision(model: nn.Module, kwargs: dict[str, Any]) -> Precision | None:
    """Removes ours from `kwargs`. By default it is that with which `model` has been optimised."""
    if "precision" in kwargs and "precision" not in inspect.signature(model.forward).parameters:
        precision: Precision | None = kwargs.pop("precision")
        check_precision("explain", precision)
        return precision
    root = _optimized_forwards(model).get(_unwrap(model))
    return None if root is None else root.runner.compilation.backend.precision


def _stock_call(model: nn.Module) -> Callable[[Inputs], Any]:
    forwards = _optimized_forwards(model)
    return _call_with(model, {module: each.previous for module, each in forwards.items()})


def _optimized_call(
    model: nn.Module, backend: "Backend", settings: dict[str, Any]
) -> Callable[[Inputs], Any]:
    with optimized_with(model, backend, **settings):
        return _call_with(model, {**_optimized_forwards(model)})


def _call_with(model: nn.Module, forwards: dict[nn.Module, Any]) -> Callable[[Inputs], Any]:
    """A call during which those modules have those forwards. None stands for that of the class."""

    def install(module: nn.Module, forward: Any) -> None:
        vars(module).pop("forward", None)
        if forward is not None:
            vars(module)["forward"] = forward

    def call(inputs: Inputs) -> Any:
        before = {module: vars(module).get("forward") for module in forwards}
        try:
            for module, forward in forwards.items():
                install(module, forward)
            return model(*inputs[0], **inputs[1])
        finally:
            for module, forward in before.items():
                install(module, forward)

    return call

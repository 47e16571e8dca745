"""`explain`: one call of a model, as it is and as `optimize` would run it; or all calls so far."""

import contextlib
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_kernels._torch_compat import current_sdpa_backends
from torch_kernels.frontend.explain._report import Calls, History, Padding, Report
from torch_kernels.frontend.explain._state import (
    Entries,
    entries_of,
    leaving_no_trace,
    random_states,
    with_entries,
)
from torch_kernels.frontend.explain._values import copied, largest_difference, leaves, numbers_in
from torch_kernels.frontend.optimize._binding import InstanceMethod, methods_of
from torch_kernels.frontend.optimize._optimize import modules_in, optimize_with
from torch_kernels.frontend.optimize._options import without_cuda_graphs
from torch_kernels.ops.fp8.linear import Precision, check_precision
from torch_kernels.rewrite._finding import Finding
from torch_kernels.rewrite._target import Target

if TYPE_CHECKING:
    from torch_kernels.frontend.explain._gpu import Variant
    from torch_kernels.frontend.optimize._runner import Runner
    from torch_kernels.rewrite._backend import Backend

# A call's positional and keyword arguments.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def explain(model: Any, /, *args: Any, **kwargs: Any) -> Report | History:
    """Reports what `optimize` replaces in `model(*args, **kwargs)`, and what it leaves and why.

    `model` is a module, a pipeline, or a bound method of either. The report prints as a table. It
    has the largest difference in the outputs, and for a model on a GPU the time and the peak memory
    before and after. On the CPU it shows what a Hopper GPU would get. The call runs under the
    caller's grad mode and autocast, and changes neither the model nor the inputs nor the random
    generators.

    The keyword `precision` is that of `optimize`, unless the model's forward has one of that name.

    Given an optimised model and no inputs, it calls nothing, and reports on the calls so far.
    """
    is_method = inspect.ismethod(model) or isinstance(model, InstanceMethod)
    owner = model.__self__ if is_method else model
    modules = nn.ModuleList(modules_in(owner, "explain"))
    if not (is_method or args or kwargs):
        if runners := _runners(modules):
            return _history(type(owner).__name__, runners)
        if _needs_inputs(owner):
            raise TypeError(
                f"explain: this {type(owner).__name__} is not optimised, so it needs inputs"
            )
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = owner = model.module  # The wrapper would wait for a backward pass.
    name = type(owner).__name__
    precision = _take_precision(getattr(model, "forward", model), modules, kwargs)
    if is_method:
        name += f".{model.__name__}"
        # `optimize` replaces these two, so each variant must look them up.
        for method in ("forward", "generate"):
            if model == getattr(owner, method, None):
                model = functools.partial(_call_method, owner, method)
    return _compare(name, owner, modules, model, (args, kwargs), precision)


def _compare(
    name: str,
    owner: Any,
    modules: nn.Module,
    function: Callable[..., Any],
    inputs: Inputs,
    precision: Precision | None,
) -> Report:
    # As in `optimize`, what only compiling needs is imported here.
    from torch_kernels.frontend.explain._gpu import measure
    from torch_kernels.rewrite._backend import Backend
    from torch_kernels.rewrite.padding._skipping import RETURNS_PADDING

    gpus, settings = _gpus(modules, inputs), _earlier_settings(modules)
    runners: list[Runner] = []

    def optimized(backend: "Backend") -> "Variant":
        with with_entries(entries_of(modules)):
            optimize_with(owner, backend, False, **settings)
            runners.extend(_runners(modules))
            return functools.partial(_calling, function, entries_of(modules), "default")

    def numbers(variant: "Variant") -> dict[str, Tensor]:
        with variant() as call:
            return numbers_in(call(copied(inputs)))

    target, compiler = (Target.DEVICE, "inductor") if gpus else (Target.HOPPER, "eager")
    skips = next((each.compilation.backend.skips_padding for each in _runners(modules)), None)
    backend = Backend(target, compiler, precision, skips)
    # An earlier `optimize` may lie out of reach, under another library's wrapper.
    stance = "force_eager" if settings else "default"
    stock = functools.partial(_calling, function, _stock_entries(modules), stance)
    ours = optimized(backend)

    with leaving_no_trace(modules, gpus):
        states = random_states(gpus)
        expected = numbers(stock)
        is_random = not torch.equal(states, random_states(gpus))

    with leaving_no_trace(modules, gpus):
        actual = numbers(ours)
        findings = tuple(itertools.chain(*backend.graphs))
        if settings.get("fused_loss") and actual.keys() < expected.keys():  # It formed no logits.
            expected = {path: expected[path] for path in actual}
            findings += (Finding("linear_cross_entropy", "", "fused_loss", None),)
        difference = largest_difference(expected, actual)
        del actual
        paths, padding = _generations(runners), _padding([backend])
        report = Report(
            name, findings, len(backend.graphs), difference, generations=paths, padding=padding
        )
        if gpus:
            time_ms, peak_bytes = measure(stock, ours, inputs, gpus)
            gpu = torch.cuda.get_device_name(gpus[0])
            report = replace(report, gpu=gpu, time_ms=time_ms, peak_memory_bytes=peak_bytes)
    if padding is None and any(each.reason == RETURNS_PADDING for each in findings):
        with leaving_no_trace(modules, gpus):
            numbers(
                optimized(
                    skipping := Backend(Target.ANY_DTYPE, "eager", precision, skips_padding=True)
                )
            )
            report = replace(report, padding=_padding([skipping], is_skipped=False))
    if gpus and is_random:
        # Inductor and our attention draw other numbers from a seed, whose effect would hide ours.
        pytorchs = set(current_sdpa_backends()) - {SDPBackend.OVERRIDEABLE}
        with leaving_no_trace(modules, gpus), sdpa_kernel(list(pytorchs)):
            drawing_alike = optimized(Backend(target, "eager", precision, False))
            report = replace(
                report, difference=largest_difference(expected, numbers(drawing_alike))
            )
    return report


def _padding(backends: Sequence["Backend"], *, is_skipped: bool = True) -> Padding | None:
    tokens, padded, flops = map(
        sum, zip(*(astuple(each.padding) for each in backends), strict=True)
    )
    return Padding(tokens, padded / tokens, flops, is_skipped) if tokens else None


def _history(name: str, runners: list["Runner"]) -> History:
    compilations = {id(each.compilation): each.compilation for each in runners}.values()
    calls: dict[str, Calls] = {}
    graphs = 0
    for module, tally in itertools.chain(*(each.tallies.items() for each in compilations)):
        graphs += tally.graphs
        if not module.endswith(".generate"):  # Those calls are counted by their path.
            compiled, eager = calls.get(module, (0, 0))
            calls[module] = Calls(compiled + tally.compiled_calls, eager + tally.eager_calls)
    latest = tuple(itertools.chain(*(each.latest_graphs for each in compilations)))
    findings = tuple(itertools.chain(*(graph.findings for graph in latest)))
    paths, padding = _generations(runners), _padding([each.backend for each in compilations])
    return History(name, findings, graphs, calls, latest, generations=paths, padding=padding)


def _generations(runners: list["Runner"]) -> dict[str, int]:
    compilations = {id(each.compilation): each.compilation for each in runners}.values()
    return dict(sum((each.generations for each in compilations), Counter()))


def _call_method(model: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(model, name)(*args, **kwargs)


def _needs_inputs(model: Any) -> bool:
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    return any(p.kind < p.VAR_POSITIONAL and p.default is p.empty for p in parameters)


def _gpus(model: nn.Module, inputs: Inputs) -> list[torch.device]:
    """Those that the call uses. Raises if the model cannot be called without changing it."""
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("explain: model has lazy parameters. Call it once, to initialise them.")
    given = [leaf for _, leaf in leaves(inputs, "") if isinstance(leaf, Tensor)]
    if any(tensor.is_meta for tensor in given):
        raise ValueError("explain: an input is on the meta device, but the call needs values")
    return list(dict.fromkeys(tensor.device for tensor in tensors + given if tensor.is_cuda))


def _runners(model: nn.Module) -> list["Runner"]:
    """Those of an earlier `optimize`, from the outside in."""
    methods = (each for module in model.modules() for each in methods_of(module).values())
    return [each.runner for each in methods if hasattr(each, "runner")]


def _earlier_settings(model: nn.Module) -> dict[str, Any]:
    """The keyword arguments with which `model` has been optimised, if it has."""
    if not (runners := _runners(model)):
        return {}
    return without_cuda_graphs(runners[0].options) | {"fused_loss": runners[0].loss is not None}


def _take_precision(
    function: Callable[..., Any], model: nn.Module, kwargs: dict[str, Any]
) -> Precision | None:
    """Removes ours from `kwargs`. By default it is that with which `model` has been optimised."""
    if "precision" in kwargs and "precision" not in inspect.signature(function).parameters:
        precision: Precision | None = kwargs.pop("precision")
        check_precision("explain", precision)
        return precision
    runners = _runners(model)
    return runners[0].compilation.backend.precision if runners else None


def _stock_entries(model: nn.Module) -> Entries:
    entries = entries_of(model)
    for module, attributes in entries.items():
        for name, method in methods_of(module).items():
            attributes.pop(name, None)
            if name == "forward" and (previous := vars(method)["previous"]) is not None:
                attributes[name] = previous
    return entries


@contextlib.contextmanager
def _calling(
    function: Callable[..., Any], entries: Entries, stance: str
) -> Iterator[Callable[[Inputs], Any]]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(with_entries(entries))
        if stance != "default":
            stack.enter_context(torch.compiler.set_stance(stance))
        yield lambda inputs: function(*inputs[0], **inputs[1])

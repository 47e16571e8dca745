"""Compiles with Inductor, or without it where it fails: a model that runs eagerly must run."""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from torch_kernels._torch_compat import (
    OpOverload,
    aot_eager,
    boxed_nop,
    compile_fx,
    compile_fx_inner,
    dynamo_errors,
    inductor_config,
    is_builtin,
    set_grad_enabled,
    view_to_reshape,
    without_autograd,
)
from torch_kernels.ops._core._autograd import is_transformed
from torch_kernels.ops._core._compile_cache import extend_cache_key
from torch_kernels.ops._core._inductor import declare_opaque
from torch_kernels.ops._core._registration import ROWS
from torch_kernels.rewrite._embedding import decompositions
from torch_kernels.rewrite.graph._nodes import is_tensor
from torch_kernels.rewrite.patterns.fp8_gradients import round_in_norms

CUDA_GRAPHS = "triton.cudagraphs"

OnFailure = Callable[[Exception], None]


def compile_with_inductor(
    module: fx.GraphModule,
    inputs: list[Any],
    settings: dict[str, Any],
    on_failure: OnFailure,
) -> Callable[..., Any]:
    """`on_failure` may be called later too: a backward graph is compiled at its first use."""
    is_inference = not torch.is_grad_enabled() and not module.graph.find_nodes(
        op="call_function", target=set_grad_enabled
    )
    if (
        is_inference
        and not settings.get(CUDA_GRAPHS)
        and all(map(_needs_no_code, module.graph.nodes))
    ):
        module.recompile()
        return functools.partial(_run_without_autograd, module.forward)
    with inductor_config.patch(settings):
        table = decompositions()  # Some settings choose among them.
        extend_cache_key()
    _declare_custom_ops(module)
    inner = functools.partial(_compile_pass, on_failure)
    with _catching() as failures:
        compiled: Any = compile_fx(module, inputs, inner, settings, table)
    if failures:
        # An error that is the model's own comes again here.
        compiled = aot_eager(module, inputs)
        on_failure(*failures)
    elif is_inference and not settings.get(CUDA_GRAPHS):
        compiled = functools.partial(_run_without_autograd, compiled)
    return compiled  # type: ignore[no-any-return]


def _needs_no_code(node: fx.Node) -> bool:
    """Whether it is an input, an output, or a call of one of our kernels that stands alone."""
    if node.op in ("placeholder", "output") or node.target is operator.getitem:
        return node.op != "call_function" or not is_tensor(node.args[0])
    return node.target in ROWS


def _run_without_autograd(compiled: Callable[..., Any], *args: Any) -> Any:
    """Spares each of our ops its Python kernel, which takes a quarter of its time on the host."""
    if is_transformed():
        return compiled(*args)
    with without_autograd():
        return compiled(*args)


def _compile_pass(
    on_failure: OnFailure, module: fx.GraphModule, inputs: Sequence[Any], **options: Any
) -> Any:
    if not options.get("is_backward"):
        return compile_fx_inner(module, inputs, **options)
    round_in_norms(module)
    graph = copy.deepcopy(module.graph)  # Inductor edits it into one that only it can run.
    with _catching() as failures:
        return compile_fx_inner(module, inputs, **options)
    on_failure(*failures)
    stock = fx.GraphModule(module, graph)
    view_to_reshape(stock)  # Inductor's forward pass chooses the strides of what it saves.
    return boxed_nop(stock, list(inputs))


@contextlib.contextmanager
def _catching() -> Iterator[list[Exception]]:
    """Lets through the exceptions that tell Dynamo to trace again, or to break the graph."""
    failures: list[Exception] = []
    try:
        yield failures
    except (
        dynamo_errors.RestartAnalysis,
        dynamo_errors.SkipFrame,
        *dynamo_errors.exceptions_allowed_to_be_fallback,
    ):
        raise
    except Exception as error:  # noqa: BLE001 (Inductor's passes raise every kind)
        failures.append(getattr(error, "inner_exception", error))


def _declare_custom_ops(module: fx.GraphModule) -> None:
    """Another library's op after many of ours would stall Inductor just as ours would."""
    for node in module.graph.nodes:
        is_op = isinstance(node.target, OpOverload)
        if is_op and not is_builtin(node.target):
            declare_opaque(node.target)

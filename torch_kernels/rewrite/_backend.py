"""The torch.compile backend: the pass, then Inductor."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch_kernels._torch_compat import (
    FakeTensor,
    InductorWrapper,
    OpOverloadPacket,
    enter_dual_level,
    lookup_backend,
    tree_leaves,
)
from torch_kernels.ops.fp8.linear import Precision, check_precision
from torch_kernels.rewrite._buckets import compile_by_bucket
from torch_kernels.rewrite._finding import Finding
from torch_kernels.rewrite._inductor import CUDA_GRAPHS, compile_with_inductor
from torch_kernels.rewrite._pass import rewrite
from torch_kernels.rewrite._repeats import compile_by_block
from torch_kernels.rewrite._sdpa_guard import guard_sdpa_backends, has_attention
from torch_kernels.rewrite._streams import run_on_streams, uses_streams
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.graph._composites import inline_composites
from torch_kernels.rewrite.graph._effects import Mode, bodies_of
from torch_kernels.rewrite.graph._nodes import value
from torch_kernels.rewrite.graph._to_aten import to_aten
from torch_kernels.rewrite.padding._counts import Counts, PaddingSeen
from torch_kernels.rewrite.padding._skipping import PADDING, TOO_SMALL, Options, skip_padding
from torch_kernels.rewrite.padding._stream import run_closed, take_stream
from torch_kernels.rewrite.patterns import fp8_blocks
from torch_kernels.rewrite.patterns.folded_norm import fold_norms
from torch_kernels.rewrite.patterns.updates import gather_updates

# In a node's `meta`: the caller gets this output, but does not read its padded positions.
UNSEEN = "has_unseen_padding"
_TRANSFORM_MODULES = ("torch._C._functorch", "torch._functorch.predispatch")
_DUAL_LEVELS = (enter_dual_level,)
_FAILED = "Inductor failed"


class Backend:
    """Compiles with `compiler`, a backend or its name, and keeps the findings of each graph."""

    __name__ = "torch_kernels"
    skips_padding: bool | None = None  # For a model that was saved without it.

    def __init__(
        self,
        target: Target = Target.DEVICE,
        compiler: str | Callable[..., Any] = "inductor",
        precision: Precision | None = None,
        skips_padding: bool | None = None,
    ) -> None:
        self.target, self.compiler, self.precision = target, compiler, precision
        self.skips_padding = skips_padding
        self.graphs: list[list[Finding]] = []

    @functools.cached_property
    def padding(self) -> PaddingSeen:
        return PaddingSeen()

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        settings = InductorWrapper(mode, options, None).config
        had_attention = has_attention(module)
        outputs = enumerate(tree_leaves(module.graph.output_node().args))
        unseen = {index for index, x in outputs if isinstance(x, fx.Node) and UNSEEN in x.meta}
        stream, streamed = take_stream(module)
        skipping = Options(unseen | streamed, bool(self.skips_padding and unseen), stream)
        if reason := _why_unreadable(module):
            findings = [Finding("graph", "", "", reason)]
        else:
            inline_composites(module, Mode.current())
            to_aten(module)
            findings = rewrite(module, self.target, self.precision)
        if had_attention or any(each.pattern == "attention" for each in findings):
            guard_sdpa_backends()
        inputs = list(example_inputs)
        # Where Dynamo has split the graph for DDP, it will call each part on fake tensors.
        is_part = any(isinstance(each, FakeTensor) for each in inputs)
        if uses_streams(module):
            findings.append(
                Finding("graph", "", "", "it uses streams, which Inductor would not keep")
            )
            fp8_blocks.lower(module)
            compiled: Callable[..., Any] = functools.partial(run_on_streams, module)
        elif reason or is_part or self.skips_padding is False:
            compiled = self._compile(module, inputs, settings, findings)
        else:
            compiled = self._compile_packed(module, inputs, settings, findings, skipping)
        reasons = {each.reason for each in findings if each.pattern == PADDING}
        if stream is not None and reasons and reasons <= {None, TOO_SMALL}:
            compiled = functools.partial(run_closed, compiled)
        # Only now: the compiler may have Dynamo trace again, and then call us again.
        self.graphs.append(findings)
        return compiled

    def _compile_packed(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        settings: dict[str, Any],
        findings: list[Finding],
        options: Options,
    ) -> Callable[..., Any]:
        counts = Counts(self.padding, is_coarse=bool(settings.get(CUDA_GRAPHS)))
        with counts.taking_guards():
            findings += skip_padding(module, self.target, counts, options)
            added = module.graph.find_nodes(op="placeholder")[len(inputs) :]
            if not added:
                return self._compile(module, inputs, settings, findings)
            once = settings | {CUDA_GRAPHS: False}
            compiler = functools.partial(self._compile, settings=once, findings=findings)
            count = counts.counter(module, inputs, compiler, options.stream)
            compiled = self._compile(module, [*inputs, *map(value, added)], settings, findings)
        return lambda *args: compiled(*args, *count(*args))

    def _compile(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        settings: dict[str, Any],
        findings: list[Finding],
    ) -> Callable[..., Any]:
        if self.precision is not None:
            fp8_blocks.lower(module)
        fold_norms(module)
        compiler = lookup_backend(self.compiler)
        if self.compiler == "inductor":
            on_failure = functools.partial(self._report_failure, findings)
            compiler = functools.partial(
                compile_with_inductor, settings=settings, on_failure=on_failure
            )
        # A CUDA graph for each block would copy its inputs.
        if not settings.get(CUDA_GRAPHS) and (split := compile_by_block(module, inputs, compiler)):
            return split
        gather_updates(module)
        return compile_by_bucket(module, inputs, compiler)

    def _report_failure(self, findings: list[Finding], error: Exception) -> None:
        cause = f"{type(error).__name__}: {error}".strip()
        earlier = (each.reason or "" for graph in self.graphs for each in graph)
        if not any(reason.startswith(_FAILED) for reason in earlier):
            warnings.warn(
                f"torch_kernels: {_FAILED} on a graph. It runs without Inductor, and so will any "
                f"other on which that fails. Our ops stay in place. The error was {cause}",
                RuntimeWarning,
                stacklevel=1,
            )
        findings.append(Finding("graph", "", "", f"{_FAILED}: {cause.splitlines()[0]}"))

    @staticmethod
    def reset() -> None:
        """Called by `torch.compiler.reset()`."""
        _shared_backend.cache_clear()
        if torch.cuda.is_initialized():
            InductorWrapper("reduce-overhead", None, None).reset()


@functools.cache
def _shared_backend(precision: Precision | None, skips_padding: bool | None = None) -> Backend:
    """So that it warns once, not for each graph."""
    return Backend(precision=precision, skips_padding=skips_padding)


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """`torch.compile(model, backend="torch_kernels")`, with Inductor's `mode` and `options`.

    The options may also have `precision`, and `skip_padding=False`, as for `optimize`.
    """
    options = dict(settings.pop("options", None) or {})
    precision = options.pop("precision", None)
    check_precision("the torch_kernels backend", precision)
    if (skips := options.pop("skip_padding", None)) not in (None, False):
        raise ValueError(
            f"skip_padding is {skips!r}, but the backend takes only False; use optimize"
        )
    shared = _shared_backend(precision, skips)
    return shared(module, example_inputs, options=options or None, **settings)


def fp8_backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """For a caller that gives a mode, beside which torch.compile takes no options."""
    return _shared_backend("fp8")(module, example_inputs, **settings)


backend.reset = fp8_backend.reset = Backend.reset  # type: ignore[attr-defined]


def _why_unreadable(module: fx.GraphModule) -> str | None:
    for node in module.graph.nodes:
        target = node.target
        if target in _DUAL_LEVELS or getattr(target, "__module__", None) in _TRANSFORM_MODULES:
            return "it holds a torch.func transform or forward-mode autodiff"
        if _changes_shape_in_place(node):  # The fake values before it then show the later shape.
            return (
                f"it changes a tensor's shape in place, with {getattr(target, '__name__', target)}"
            )
        for body in bodies_of(node):
            if reason := _why_unreadable(body):
                return reason
    return None


def _changes_shape_in_place(node: fx.Node) -> bool:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    name = str(name).partition(".")[0]
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    if not isinstance(packet, OpOverloadPacket) or name == "detach_":
        return False
    return any(torch.Tag.inplace_view in getattr(packet, each).tags for each in packet.overloads())

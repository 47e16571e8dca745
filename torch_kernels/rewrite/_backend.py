"""The torch.compile backend: the pass, then Inductor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor.compile_fx import compile_fx
from torch._library.utils import is_builtin

from torch_kernels.ops._inductor import declare_opaque
from torch_kernels.ops.fp8_linear import Precision, check_precision
from torch_kernels.rewrite._composites import inline_composites
from torch_kernels.rewrite._effects import Mode, bodies_of
from torch_kernels.rewrite._embedding import decompositions
from torch_kernels.rewrite._finding import Finding
from torch_kernels.rewrite._pass import rewrite
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite._to_aten import to_aten

_TRANSFORM_MODULES = ("torch._C._functorch", "torch._functorch.predispatch")
_DUAL_LEVELS = (torch._C._enter_dual_level,)


class Backend:
    """Compiles with `compiler`, a backend's name, and keeps the findings of each graph."""

    __name__ = "torch_kernels"
    precision: Precision | None = None  # For a model that was pickled without one.

    def __init__(
        self,
        target: Target = Target.DEVICE,
        compiler: str = "inductor",
        precision: Precision | None = None,
    ) -> None:
        self.target, self.compiler, self.precision = target, compiler, precision
        self.graphs: list[list[Finding]] = []

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        if reason := _why_unreadable(module):
            findings = [Finding("graph", "", "", reason)]
        else:
            inline_composites(module, Mode.current())
            to_aten(module)
            findings = rewrite(module, self.target, self.precision)
        if self.compiler == "inductor":
            compiler = _inductor(mode, options)
            _declare_custom_ops(module)
        else:
            compiler = torch._dynamo.lookup_backend(self.compiler)
        compiled: Callable[..., Any] = compiler(module, list(example_inputs))
        # Only now: the compiler may have Dynamo trace again, and then call us again.
        self.graphs.append(findings)
        return compiled

    @staticmethod
    def reset() -> None:
        """Called by `torch.compiler.reset()`."""
        if torch.cuda.is_initialized():
            torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """`torch.compile(model, backend="torch_kernels")`, with Inductor's `mode` and `options`.

    The options may also have `precision`, as for `optimize`.
    """
    options = dict(settings.pop("options", None) or {})
    precision = options.pop("precision", None)
    check_precision("the torch_kernels backend", precision)
    return Backend(precision=precision)(module, example_inputs, options=options or None, **settings)


def fp8_backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """For a caller that gives a mode, beside which torch.compile takes no options."""
    return Backend(precision="fp8")(module, example_inputs, **settings)


backend.reset = fp8_backend.reset = Backend.reset  # type: ignore[attr-defined]


def _inductor(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    settings = torch._TorchCompileInductorWrapper(mode, options, None).config
    # Some settings choose among the decompositions.
    with torch._inductor.config.patch(settings):
        table = decompositions()
    return functools.partial(compile_fx, config_patches=settings, decompositions=table)


def _declare_custom_ops(module: fx.GraphModule) -> None:
    """Another library's op after many of ours would stall Inductor just as ours would."""
    for node in module.graph.nodes:
        is_op = isinstance(node.target, torch._ops.OpOverload)
        if is_op and not is_builtin(node.target):
            declare_opaque(node.target)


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
    if not isinstance(packet, torch._ops.OpOverloadPacket) or name == "detach_":
        return False
    return any(torch.Tag.inplace_view in getattr(packet, each).tags for each in packet.overloads())

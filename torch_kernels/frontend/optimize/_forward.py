"""The `forward` that `optimize` gives an instance."""

import functools
import inspect
import types
from typing import Any

from torch import nn

from torch_kernels.frontend.optimize._binding import Function, InstanceMethod
from torch_kernels.frontend.optimize._runner import Runner
from torch_kernels.frontend.optimize._tracing import TracingSettings
from torch_kernels.frontend.transformers import _models as transformers


class OptimizedForward(InstanceMethod):
    """Stands in for a bound method, which pickle would turn back into the class's forward."""

    def __init__(self, model: nn.Module, runner: Runner) -> None:
        super().__init__(model)
        self.__name__ = "forward"
        self.previous = _unoptimized(vars(model).get("forward"), model)
        self.runner = runner
        # What accelerate has put aside, to restore when it unwraps the model.
        self._is_prepared = "_original_forward" in vars(model)
        self._unprepared = _unoptimized(vars(model).get("_original_forward"), model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.runner.run(self.__self__, self.previous, args, kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        model = self.__self__
        return inspect.signature(self.previous or types.MethodType(type(model).forward, model))

    @property
    def __code__(self) -> Any:
        """torch.export reads the forward's place in the source."""
        return type(self.__self__).forward.__code__

    @property
    def __func__(self) -> Function:
        """What accelerate wraps and binds again, so that a copy of its model uses its own weights.

        It has no `__wrapped__`, because accelerate unwraps as far as those lead.
        """
        return self._unbound(self.previous)

    @property
    def __wrapped__(self) -> Function:
        """Leads accelerate to an optimised forward without its own wrappers."""
        if not vars(self).get("_is_prepared"):
            raise AttributeError("__wrapped__")
        return self._unbound(self._unprepared)

    def _unbound(self, previous: Function | None) -> Function:
        runner = self.runner

        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return runner.run(model, previous, args, kwargs)

        signature = self.__signature__
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [first, *signature.parameters.values()]
        vars(forward)["__signature__"] = signature.replace(parameters=parameters)
        return forward


def _unoptimized(forward: Function | None, model: nn.Module) -> Function | None:
    """None stands for the forward of the class."""
    if isinstance(forward, OptimizedForward) and forward.__self__ is model:
        return forward.previous
    if isinstance(forward, types.MethodType) and forward.__self__ is not model:
        return functools.partial(forward)  # so that it is never bound to this model
    return None if forward == types.MethodType(type(model).forward, model) else forward


def get_compiled_call(
    model: Any, compile_config: Any = None, *, runner: Runner | None = None, **_: Any
) -> Function:
    """`generate` compiles its steps over a static cache itself, by default without our backend."""
    config = compile_config or transformers.default_compile_config()
    if config.backend != "inductor":
        settings = TracingSettings(model, guard_hooks=True, fullgraph=False)
        return functools.partial(settings.call, type(model).get_compiled_call(model, config))
    options = {name: value for name, value in config.to_dict().items() if name != "backend"}
    steps = (runner or model.forward.runner).with_options(options)
    return lambda *args, **kwargs: steps.run(model, model._call_impl, args, kwargs)

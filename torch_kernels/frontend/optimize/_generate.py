"""The `generate` that `optimize` gives an instance."""

import functools
import inspect
import types
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torch_kernels.frontend.optimize._binding import InstanceMethod
from torch_kernels.frontend.optimize._record import Compilation
from torch_kernels.rewrite._finding import Declined

if TYPE_CHECKING:
    from torch_kernels.frontend.transformers._planner import Planner


class OptimizedGenerate(InstanceMethod):
    """transformers' own method, with our step under its loops."""

    def __init__(self, model: nn.Module, compilation: Compilation) -> None:
        super().__init__(model)
        self.__name__, self.compilation = "generate", compilation

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.__self__
        if torch.compiler.is_compiling():
            return type(model).generate(model, *args, **kwargs)
        # `generate` looks its loop up on the class. `custom_generate` would replace every kind of
        # loop, and hide the streamer. So for this call the model's attributes get another class.
        view: Any = object.__new__(_with_our_loops(model.__class__))
        object.__setattr__(view, "__dict__", vars(model))
        object.__setattr__(view, "_generate_method", self)
        return type(model).generate(view, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        model: Any = self.__self__
        return inspect.signature(types.MethodType(type(model).generate, model))

    @functools.cached_property
    def planner(self) -> "Planner":
        from torch_kernels.frontend.transformers._planner import Planner

        return Planner(self.compilation)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "planner"}


def _run_loop(
    view: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *,
    _name: str,
    **given: Any,
) -> Any:
    from torch_kernels.frontend.transformers import _loops

    method: OptimizedGenerate = view._generate_method
    model, paths = method.__self__, method.compilation.generations
    call = _loops.Call(model, input_ids, logits_processor, stopping_criteria, generation_config)
    try:
        plan = method.planner.plan(model, input_ids, generation_config, given)
        if _name == "_beam_search" and plan.prompt.past_length:
            raise Declined("its beams start from a cache")
    except Declined as refusal:
        paths[f"transformers' loop: {refusal.reason}"] += 1
    else:
        is_ours = _name == "_sample"
        paths["our loop" if is_ours else "our step, in transformers' beam search"] += 1
        return (_loops.sample if is_ours else _loops.beam_search)(method.planner, plan, call, given)
    settings = dict(zip(call._fields[2:], call[2:], strict=True))
    return getattr(type(model), _name)(model, input_ids, **settings, **given)


@functools.cache
def _with_our_loops(model_class: Any) -> type:
    @functools.wraps(model_class._assisted_decoding)
    def assisted(view: Any, *args: Any, **kwargs: Any) -> Any:
        method: OptimizedGenerate = view._generate_method
        method.compilation.generations["transformers' loop: assisted decoding"] += 1
        return model_class._assisted_decoding(method.__self__, *args, **kwargs)

    members = {name: getattr(model_class, name) for name in ("__module__", "__qualname__")}
    members |= {"__slots__": ("_generate_method",), "_assisted_decoding": assisted}
    for name in ("_sample", "_beam_search"):
        members[name] = functools.partialmethod(_run_loop, _name=name)
    return types.new_class(model_class.__name__, (model_class,), None, lambda x: x.update(members))

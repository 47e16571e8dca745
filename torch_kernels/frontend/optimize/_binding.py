"""Methods of one module, which neither keep it alive nor stay with it when it is copied.

A bound method in a module's own attributes is a reference cycle, and in a copy of those attributes
it still runs the original.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

Function = Callable[..., Any]


class InstanceMethod:
    """Holds its module's attributes, but not the module. So it may outlive the module."""

    def __init__(self, module: nn.Module) -> None:
        self.bind(module)

    def bind(self, module: nn.Module) -> None:
        self._remains = type(module), vars(module)
        self._module = weakref.ref(module, functools.partial(_release, vars(module)))

    @property
    def __self__(self) -> nn.Module:
        module = self._module()
        if module is None:
            module_class, attributes = self._remains
            module = self._successor = object.__new__(module_class)
            object.__setattr__(module, "__dict__", attributes)
            self._module = weakref.ref(module)
        return module

    def __getstate__(self) -> dict[str, Any]:
        binding = "_remains", "_module", "_successor"
        state = {name: value for name, value in vars(self).items() if name not in binding}
        return state | {"__self__": self.__self__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.bind(vars(self).pop("__self__"))


class BoundFunction(InstanceMethod):
    """What `types.MethodType(function, module)` would be."""

    def __init__(self, function: Function, module: nn.Module) -> None:
        super().__init__(module)
        self.function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.__self__, *args, **kwargs)


def set_method(name: str, method: InstanceMethod) -> None:
    """Gives it to its module, and to the copies that will be made of that."""
    module = method.__self__
    vars(module)[name] = method
    for copier, function in COPIERS.items():
        vars(module)[copier] = BoundFunction(function, module)


def methods_of(module: nn.Module) -> dict[str, InstanceMethod]:
    return _bound_to(module, vars(module))


def _bound_to(module: nn.Module, attributes: dict[str, Any]) -> dict[str, InstanceMethod]:
    return {
        name: value
        for name, value in attributes.items()
        if isinstance(value, InstanceMethod) and value._module() is module
    }


def _release(
    attributes: dict[str, Any],
    dead: weakref.ref[nn.Module],
    kind: type[InstanceMethod] = InstanceMethod,  # At exit, a module may outlive our globals.
) -> None:
    """Breaks the cycle between a dead module's attributes and a method among them."""
    for name, value in list(attributes.items()):
        if isinstance(value, kind) and value._module is dead:
            del attributes[name]


def _reduce(module: nn.Module, protocol: int) -> Any:
    """`copy` and `pickle` look for `__reduce_ex__` and `__setstate__` on the instance."""
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    if len(reduced) < 3 or not isinstance(reduced[2], dict):  # A format of the class's own.
        return reduced
    make, args, state, *items = reduced
    return _blank, (make, args), state | methods_of(module), *items


def _blank(make: Function, args: tuple[Any, ...]) -> Any:
    module: nn.Module = make(*args)
    vars(module)["__setstate__"] = functools.partial(_set_state, module)
    return module


def _set_state(module: nn.Module, state: dict[str, Any]) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    # In a deep copy they are bound to the copy already.
    original = getattr(state["__reduce_ex__"], "_module", None)
    if original is not None and original() is not module:
        _take_methods(module, original())


def _replicate(module: nn.Module) -> nn.Module:
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    _take_methods(replica, module)
    return replica


def _take_methods(module: nn.Module, original: nn.Module) -> None:
    for name, method in _bound_to(original, vars(module)).items():
        vars(module)[name] = own = copy.copy(method)
        own.bind(module)


COPIERS: dict[str, Function] = {
    "__reduce_ex__": _reduce,
    "_replicate_for_data_parallel": _replicate,
}

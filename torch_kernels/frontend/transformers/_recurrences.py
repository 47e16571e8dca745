"""The functions of linear attention and state-space layers, which stay out of the graph.

Each calls another library's kernel, or else loops over the sequence, which Dynamo would unroll.
"""

import ast
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

_DECORATOR = "use_kernel_func_from_hub_with_fallback"


class Recurrence:
    """One such function, under its global name."""

    def __init__(self, module: ModuleType, name: str, library: str) -> None:
        self._names, self._name = vars(module), name
        self.stock: Callable[..., Any] = self._names[name]
        self.has_kernel = importlib.util.find_spec(library) is not None
        self._substitute = self.stock
        # Always the same function, which Dynamo's guards know.
        self._untraced = torch.compiler.disable(self._call, reason="it loops over the sequence")

    def hide(self, substitute: Callable[..., Any]) -> bool:
        """Whether it did so: another call may have, or someone may have replaced the function."""
        if is_stock := self._names[self._name] is self.stock:
            self._names[self._name], self._substitute = self._untraced, substitute
        return is_stock

    def restore(self) -> None:
        self._names[self._name] = self._substitute = self.stock

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._substitute(*args, **kwargs)


def recurrences(model: nn.Module) -> list[Recurrence]:
    files = {sys.modules.get(type(module).__module__) for module in model.modules()}
    return [
        each for file in files if file and _DECORATOR in vars(file) for each in _defined_in(file)
    ]


@functools.cache
def _defined_in(module: ModuleType) -> list[Recurrence]:
    """From the source, because what the decorator returns differs from release to release."""
    return [
        Recurrence(module, function.name, ast.literal_eval(call.args[1]))
        for function in ast.parse(inspect.getsource(module)).body
        if isinstance(function, ast.FunctionDef)
        for call in function.decorator_list
        if isinstance(call, ast.Call)
        and ast.unparse(call.func) == _DECORATOR
        and any(isinstance(node, ast.For) for node in ast.walk(function))
    ]

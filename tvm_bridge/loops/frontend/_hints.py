"""The decorators `optimize_hint` and `precision`."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tvm_bridge.loops._expressions import Type

MAX_PER_THREAD = 64
_MAX_TILE = 2**20
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


@dataclasses.dataclass(frozen=True)
class Hints:
    """None leaves a choice to the scheduler."""

    parallel: bool | tuple[str, ...] | None = None
    vectorize: bool | str | None = None
    tile: tuple[int, ...] | None = None
    per_thread: tuple[int, ...] | None = None
    fuse: bool | None = None


@dataclasses.dataclass(frozen=True)
class Precision:
    """Names of dtypes. None follows the tensors."""

    input: str | None = None
    output: str | None = None
    accumulate: str | None = None

    def accumulator(self, tensor_dtypes: Iterable[str]) -> Type | None:
        if self == Precision():
            return None
        dtypes = [self.accumulate] if self.accumulate else [self.input, self.output, *tensor_dtypes]
        return Type.FLOAT64 if "float64" in dtypes else Type.FLOAT32


@dataclasses.dataclass(frozen=True)
class Settings:
    hints: Hints = dataclasses.field(default_factory=Hints)
    precision: Precision = dataclasses.field(default_factory=Precision)


@dataclasses.dataclass(frozen=True)
class Annotated:
    """A function with settings, which `kernel` takes. The function itself is not changed."""

    function: Any
    settings: Settings

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def with_settings(self, settings: Settings) -> "Annotated":
        return Annotated(self.function, settings)


def optimize_hint(hints: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Overrides a kernel's automatic schedule. A hint that could change the result is refused.

    Args:
        hints: Any of these keys.
            "parallel": a bool, or the names of the loops that are to become threads.
            "vectorize": a bool, or the name of the loop that is to become vector lanes.
            "tile": the iterations of the last independent loops in a GPU block or a CPU task.
            "per_thread": those of them that one thread holds in registers.
            "fuse": whether neighbouring loop nests become one.
    """
    given = _known_keys("optimize_hint", hints, Hints)
    for key, value in given.items():
        given[key] = _checked_hint(key, value)
    tile, per_thread = given.get("tile", ()), given.get("per_thread", ())
    if math.prod(per_thread) > MAX_PER_THREAD:
        raise ValueError(f"optimize_hint: per_thread has more than {MAX_PER_THREAD} iterations")
    if any(a % b for a, b in zip(tile[::-1], per_thread[::-1], strict=False)):
        raise ValueError(f"optimize_hint: per_thread {per_thread} does not divide tile {tile}")
    return lambda function: _changed(function, "hints", given)


def precision(types: Mapping[str, str]) -> Callable[[Any], Any]:
    """Sets a kernel's floating-point types, each "fp16", "bf16", "fp32" or "fp64".

    Args:
        types: Any of these keys.
            "input": tensors that are only read are converted to it.
            "output": tensors that are stored to must have it.
            "accumulate": the type of arithmetic and of sums. It is "fp32", or "fp64" if any tensor
                is.
    """
    given = _known_keys("precision", types, Precision)
    for key, value in given.items():
        allowed = list(_DTYPES)[2:] if key == "accumulate" else list(_DTYPES)
        if value not in (*allowed, *map(_DTYPES.get, allowed)):
            raise ValueError(f"precision: {key} is {value!r}, but needs to be one of {allowed}")
        given[key] = _DTYPES.get(value, value)
    return lambda function: _changed(function, "precision", given)


def _known_keys(caller: str, given: Any, kind: Any) -> dict[str, Any]:
    keys = [field.name for field in dataclasses.fields(kind)]
    if not isinstance(given, Mapping):
        raise TypeError(f"{caller} needs a dict with any of the keys {keys}, but got {given!r}")
    if unknown := [key for key in given if key not in keys]:
        raise ValueError(f"{caller}: {unknown[0]!r} is not one of {keys}")
    return dict(given)


def _checked_hint(key: str, value: Any) -> Any:
    items = tuple(value) if isinstance(value, tuple | list) else (value,)
    if key in ("tile", "per_thread"):
        if items and all(type(x) is int and 0 < x <= _MAX_TILE for x in items):
            return items
        needs = f"integers from 1 to {_MAX_TILE}"
    elif isinstance(value, bool) or (key == "vectorize" and isinstance(value, str)):
        return value
    elif key == "parallel" and items and all(isinstance(x, str) for x in items):
        return items
    else:
        needs = "a bool" if key == "fuse" else "a bool, or to name a loop's variable"
    raise ValueError(f"optimize_hint: {key} is {value!r}, but needs to be {needs}")


def _changed(function: Any, part: str, given: Mapping[str, Any]) -> Any:
    """`function` may be a `Kernel` too, so that the decorators work in any order."""
    if not hasattr(function, "with_settings"):
        function = Annotated(function, Settings())
    changed = dataclasses.replace(getattr(function.settings, part), **given)
    return function.with_settings(dataclasses.replace(function.settings, **{part: changed}))

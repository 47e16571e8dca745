"""What a compiled model takes and returns, in a form that is stored as JSON. Imports no torch."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# How outputs are nested: "tensor", or one of {"tuple": [...]}, {"list": [...]},
# {"dict": [[key, ...], ...]} and {"constant": value}.
Structure = str | dict[str, Any]
TENSOR = "tensor"


@dataclasses.dataclass(frozen=True)
class Input:
    """A size that is a string is chosen by the caller, and is equal wherever that name appears."""

    name: str
    dtype: str
    shape: Sequence[int | str]


@dataclasses.dataclass(frozen=True)
class Signature:
    """`ranges` has the least and the greatest value, if any, of each dynamic size.

    `written` has the positions of the inputs that a call changes.
    """

    inputs: Sequence[Input]
    ranges: Mapping[str, Sequence[int | None]]
    outputs: Structure
    written: Sequence[int] = ()

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Signature":
        return cls(**{**fields, "inputs": [Input(**each) for each in fields["inputs"]]})

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The arguments in the order of the inputs."""
        names = [each.name for each in self.inputs]
        if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
            named = f" and {', '.join(kwargs)}" if kwargs else ""
            raise TypeError(
                f"the model takes ({', '.join(names)}), but got {len(args)} by position{named}"
            )
        return [*args, *(kwargs[name] for name in names[len(args) :])]

    def check(self, tensors: Sequence[Any]) -> None:
        """Raises unless the tensors, of any library, have the inputs' dtypes and shapes."""
        seen: dict[str, tuple[int, str]] = {}
        for each, tensor in zip(self.inputs, tensors, strict=True):
            dtype, shape = str(tensor.dtype).removeprefix("torch."), list(tensor.shape)
            if dtype != each.dtype:
                raise TypeError(f"{each.name} has dtype {dtype}, but needs {each.dtype}")
            if need := self._unmet_need(each, shape, seen):
                raise ValueError(f"{each.name} has shape {shape}, but needs {need}")

    def _unmet_need(
        self, expected: Input, shape: Sequence[int], seen: dict[str, tuple[int, str]]
    ) -> str | None:
        pairs = list(zip(expected.shape, shape, strict=False))
        if len(shape) != len(expected.shape) or any(
            isinstance(wanted, int) and wanted != size for wanted, size in pairs
        ):
            sizes = (str(size) if isinstance(size, int) else "*" for size in expected.shape)
            return f"[{', '.join(sizes)}]"
        for dim, (symbol, size) in enumerate(pairs):
            if isinstance(symbol, int):
                continue
            first, owner = seen.setdefault(symbol, (size, expected.name))
            least, greatest = self.ranges.get(symbol, (1, None))
            if size != first:
                return f"{first} in dimension {dim}, to match {owner}"
            if least is not None and size < least:
                return f"at least {least} in dimension {dim}"
            if greatest is not None and size > greatest:
                return f"at most {greatest} in dimension {dim}"
        return None


def nest(structure: Structure, tensors: Iterator[Any]) -> Any:
    """`structure`, with the next of `tensors` in each place for one."""
    if isinstance(structure, str):
        return next(tensors)
    ((kind, content),) = structure.items()
    if kind == "constant":
        return content
    if kind == "dict":
        return {key: nest(child, tensors) for key, child in content}
    children = [nest(child, tensors) for child in content]
    return tuple(children) if kind == "tuple" else children

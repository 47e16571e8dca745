"""The shapes that each op of the `bench` command takes."""

import re
from collections.abc import Sequence

Shape = tuple[int, ...]

# The names of each op's sizes; none if any number will do.
DIMENSIONS = {
    "gemm": ("M", "N", "K"),
    "linear": ("M", "N", "K"),
    "gelu": (),
    "flash_attention": ("batch", "heads", "sequence", "head size"),
}

_MAX_SIZE = 2**40
_MAX_HEAD_SIZE = 256
_SEPARATOR = r"\s*[xX\N{MULTIPLICATION SIGN},]\s*|\s+"


def label(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def unmet_need(op: str, shape: object) -> str | None:
    """What `shape` must be and is not; None if `op` takes it."""
    names = DIMENSIONS[op]
    if not (
        isinstance(shape, list | tuple)
        and (len(shape) == len(names) if names else len(shape) > 0)
        and all(type(size) is int and 0 < size <= _MAX_SIZE for size in shape)
    ):
        if not names:
            return "one or more positive integers"
        return f"{len(names)} positive integers ({', '.join(names)})"
    if op == "flash_attention" and shape[-1] > _MAX_HEAD_SIZE:
        return f"sizes that end in a head size of at most {_MAX_HEAD_SIZE}"
    return None


def parse_shapes(op: str, words: Sequence[str]) -> list[Shape]:
    """The shapes after one `--shape`: `8 16 32` is one, and `8x16x32 4,4,4` is two."""
    are_whole_shapes = all(re.fullmatch(rf"\d+(({_SEPARATOR})\d+)+", word) for word in words)
    shapes = []
    for text in words if are_whole_shapes else [" ".join(words)]:
        parts = re.split(_SEPARATOR, text.strip())
        shape = tuple(map(int, parts)) if all(part.isdecimal() for part in parts) else ()
        if need := unmet_need(op, shape):
            raise ValueError(f"--shape is {text!r}, but for {op} must be {need}")
        shapes.append(shape)
    return shapes

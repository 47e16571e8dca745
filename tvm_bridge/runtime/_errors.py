"""Errors that point at the user's source."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

# A kernel reports an error in one word: the site's number plus one, then the value in these bits.
REPORTED_BITS = 48

_ERRORS = {
    error.__name__: error for error in (IndexError, RuntimeError, ValueError, ZeroDivisionError)
}


class KernelError(ValueError):
    """A kernel is outside the language, or has a hint that would change its result."""


def read_report(word: int) -> tuple[int, int | str]:
    """The site's number, and the value."""
    half = 2 ** (REPORTED_BITS - 1)
    value = word % (2 * half) - half
    return word // (2 * half) - 1, value if -half < value < half - 1 else f"{value} or beyond"


def describe(file: str, line: int, text: str, message: str) -> str:
    return f"{file}:{line}: {message}\n    {text}"


@dataclasses.dataclass(frozen=True)
class Site:
    """A place where a running kernel can fail.

    Attributes:
        file: Empty for an operator of a model, which has no source.
        error: The name of the exception that Python raises there.
        message: It may have fields for the offending `value` and the `shapes` of the arguments.
    """

    file: str
    line: int
    text: str
    error: str
    message: str

    def exception(self, value: object, shapes: Mapping[str, object]) -> Exception:
        message = self.message.format(value=value, shapes=shapes)
        if self.file:
            message = describe(self.file, self.line, self.text, message)
        return _ERRORS[self.error](message)

    def without_folders(self) -> "Site":
        """For a saved file, which must not hold the user's paths."""
        return dataclasses.replace(self, file=Path(self.file).name)

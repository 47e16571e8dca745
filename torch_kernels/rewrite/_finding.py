"""What the pass reports."""

from typing import NamedTuple


class Finding(NamedTuple):
    """A computation that one of our ops could do.

    Attributes:
        pattern: The op's name.
        module: The path of the module that holds the computation, or "".
        detail: What else the op does, such as "bias + gelu + residual".
        reason: Why it was left as it is; None if it was replaced.
    """

    pattern: str
    module: str
    detail: str
    reason: str | None


class Declined(Exception):
    """Raised by a pattern that has found its computation, but will not replace it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

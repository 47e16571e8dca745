"""Whether a converted model still gives its original's results."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Of a whole model's result, in the Euclidean norm. Rounding gives less, and a wrong graph more.
_ALLOWED = {"bfloat16": 0.15, "float16": 0.03, "float32": 0.005}


class Comparison(NamedTuple):
    """`error` is relative to the original's norm."""

    name: str
    error: float
    allowed: float

    @property
    def is_close(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        verdict = "within" if self.is_close else "over"
        return f"{self.name}: a relative error of {self.error:.2g}, {verdict} {self.allowed}"


def compare(
    name: str, found: NDArray[Any], expected: NDArray[Any], dtypes: Iterable[str]
) -> Comparison:
    """`dtypes` are those that either model computes in. NaNs and infinities have to agree."""
    allowed = max(_ALLOWED.get(dtype, _ALLOWED["float32"]) for dtype in dtypes)
    if expected.dtype.kind in "OSU":
        return Comparison(name, 0 if np.array_equal(found, expected) else np.inf, allowed)
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    is_finite = np.isfinite(expected)
    if found.shape != expected.shape or not np.array_equal(
        found[~is_finite], expected[~is_finite], equal_nan=True
    ):
        return Comparison(name, np.inf, allowed)
    error, size = (
        np.linalg.norm(x) for x in (found[is_finite] - expected[is_finite], expected[is_finite])
    )
    return Comparison(name, float(error / size if size else error), allowed)

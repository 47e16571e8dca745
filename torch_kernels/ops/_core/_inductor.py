"""Tells Inductor that it is to call an op as it is.

Left to find that out itself, it prints the op's arguments for a log message, whether or not that is
shown. Each argument prints all the opaque ops before it, once for every path, so after a few fused
layers that takes for ever.
"""

import sys
from typing import Any


def declare_opaque(op: Any) -> None:
    """Does nothing unless Inductor has been imported."""
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is not None and op not in lowering.lowerings and op not in lowering.decompositions:
        lowering.make_fallback(op, lowering.constrain_to_fake_tensors, warn=False)

"""Device functions that the kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """With programmatic dependent launch, must come before any access to global memory."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()

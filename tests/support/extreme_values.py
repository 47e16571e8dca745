"""Every value of a half-precision dtype."""

import torch


def every_value(dtype, device):
    """All 65536 values of a half dtype, NaNs and infinities included."""
    bits = torch.arange(-(2**15), 2**15, device=device).to(torch.int16)
    return bits.view(dtype)


def by_magnitude(x):
    """Masks that keep large outputs from setting the last place for small ones.

    Finite values past 1e4 are left out: there PyTorch's own formulas overflow to NaN.
    """
    size = x.float().abs()
    bands = [(size >= low) & (size < high) for low, high in ((0, 0.1), (0.1, 2), (2, 8), (8, 1e4))]
    return [*bands, ~size.isfinite()]

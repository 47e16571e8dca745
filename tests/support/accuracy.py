"""The one definition of a right result."""

import math

import torch


def to_float64(value):
    """A floating tensor in float64, for the oracle; anything else as it is."""
    is_floating = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.detach().double() if is_floating else value


def assert_accurate(ours, pytorch, exact, what="the result"):
    """Asserts that `ours` is as good as `pytorch`, which is PyTorch's result at the same dtype.

    Both have the same shape, dtype, NaNs and infinities. Against `exact`, computed in float64,
    our largest error is at most twice PyTorch's, plus one unit in the last place of the largest
    output. FP8 and integer results are equal. Each argument is a tensor, or a sequence of them.
    """
    if not isinstance(pytorch, torch.Tensor):
        for index, triple in enumerate(zip(ours, pytorch, exact, strict=True)):
            if triple[1] is None:
                assert triple[0] is None, f"{what} [{index}] should be None"
            else:
                assert_accurate(*triple, what=f"{what} [{index}]")
        return

    assert ours is not None, f"{what} is missing"
    if not pytorch.is_floating_point():
        torch.testing.assert_close(ours, pytorch, rtol=0, atol=0)
        return
    assert exact.dtype == torch.float64, "the oracle must run in float64"
    assert ours.shape == pytorch.shape == exact.shape, f"{what}: {ours.shape} != {pytorch.shape}"
    assert ours.dtype == pytorch.dtype, f"{what}: {ours.dtype} != {pytorch.dtype}"
    assert ours.device == pytorch.device, f"{what}: {ours.device} != {pytorch.device}"
    if ours.numel() == 0:
        return

    info = torch.finfo(ours.dtype)
    if info.bits == 8:
        # A last place of FP8 would excuse nearly anything.
        torch.testing.assert_close(ours.float(), pytorch.float(), rtol=0, atol=0, equal_nan=True)
        return
    ours, pytorch, exact = to_float64(ours), to_float64(pytorch), exact.detach()
    finite = pytorch.isfinite()
    same_specials = (ours == pytorch) | (ours.isnan() & pytorch.isnan())
    wrong = ~torch.where(finite, ours.isfinite(), same_specials)
    assert not wrong.any(), (
        f"{what}: NaNs or infinities differ; got {ours[wrong][:8].tolist()} "
        f"where PyTorch has {pytorch[wrong][:8].tolist()}"
    )

    def largest(values):
        return values.abs().where(finite & exact.isfinite(), 0).max().item()

    # The oracle cannot judge float64, where PyTorch's error against it is zero by definition.
    assert info.bits < 64, "use torch.testing.assert_close or gradcheck for float64 results"
    last_place = info.eps * 2 ** math.floor(math.log2(max(largest(exact), info.smallest_normal)))
    our_error, their_error = largest(ours - exact), largest(pytorch - exact)
    assert our_error <= 2 * their_error + last_place, (
        f"{what}: the largest error is {our_error:.3g}, against PyTorch's {their_error:.3g} "
        f"and a last place of {last_place:.3g}"
    )


def assert_matches(ours, pytorch, *args):
    """Asserts that the function `ours` is as accurate on `args` as the function `pytorch`."""
    assert_accurate(ours(*args), pytorch(*args), pytorch(*map(to_float64, args)))

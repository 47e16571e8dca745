"""vmap, the other torch.func transforms, and forward-mode autodiff."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad

from tests.op_table import Maker, every_case, typical_cases, typical_gradient_cases
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.differentiation import (
    RecordOps,
    as_tuple,
    assert_trains_alike,
    floating,
    is_floating,
    our_backward,
)

BATCH = 3

# PyTorch warns when an op has no vmap rule and it loops instead.
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")


def mapped_args(case, device, dtype, dims):
    samples = [case.args(device, dtype, seed) for seed in range(BATCH)]
    return [
        column[0] if dim is None else torch.stack(column, dim)
        for dim, column in zip(dims, zip(*samples, strict=True), strict=True)
    ]


def looped(function, dims):
    def run(*args):
        outputs = [
            as_tuple(
                function(
                    *(a if d is None else a.select(d, i) for a, d in zip(args, dims, strict=True))
                )
            )
            for i in range(BATCH)
        ]
        return tuple(map(torch.stack, zip(*outputs, strict=True)))

    return run


def mapped_dims(args, dim):
    """Every way to map some of the tensors; of more than four, each alone and all together."""
    choices = [(None, dim) if isinstance(arg, torch.Tensor) else (None,) for arg in args]
    count = sum(dim in choice for choice in choices)
    counts = range(1, count + 1) if count <= 4 else (1, count)
    return [dims for dims in itertools.product(*choices) if dims.count(dim) in counts]


@every_case
def test_vmap_over_any_of_the_arguments(case):
    for dims in mapped_dims(case.args("cpu", torch.float64), -1):
        args = mapped_args(case, "cpu", torch.float64, dims)
        ours = as_tuple(torch.vmap(case.ours, dims)(*args))
        torch.testing.assert_close(ours, looped(case.pytorch, dims)(*args), msg=f"dims {dims}")


@typical_gradient_cases
def test_vmap_values_and_gradients_in_half_precision(case, device):
    every_way = mapped_dims(case.args("cpu", torch.bfloat16), 0)
    for dims in (every_way[0], every_way[len(every_way) // 2], every_way[-1]):
        args = mapped_args(case, device, torch.bfloat16, dims)
        with our_backward(device):
            assert_trains_alike(torch.vmap(case.ours, dims), torch.vmap(case.pytorch, dims), *args)


@typical_cases
def test_vmap_makes_one_call(case):
    if case.op.mapped_in_one_call == ():
        pytest.skip("vmap maps its reference")
    dims = mapped_dims(case.args("cpu", torch.float32), 0)[-1]
    if case.op.mapped_in_one_call is not None:
        dims = tuple(d if i in case.op.mapped_in_one_call else None for i, d in enumerate(dims))
    args = mapped_args(case, "cpu", torch.float32, dims)
    with RecordOps() as record:
        torch.vmap(case.ours, dims)(*args)
    assert sum(op.namespace == "Kernels" for op in record.ops) == 1


def test_vmap_does_not_mistake_an_extra_dimension_for_its_own():
    make = Maker("cpu", torch.float32)
    with pytest.raises(RuntimeError, match="rank 3 cannot broadcast to rank 2"):
        torch.vmap(torch.ops.Kernels.gemm, (0, None, None))(
            make(3, 4, 4), make(4, 4), make(3, 4, 4)
        )


def on_tensors(function, args):
    """`function` of its floating tensors alone, with its other arguments fixed."""

    def run(*new):
        new = iter(new)
        return as_tuple(function(*(next(new) if is_floating(a) else a for a in args)))[0]

    return run


def func_grad(function, *primals):
    every = tuple(range(len(primals)))
    return torch.func.grad(lambda *args: function(*args).square().sum(), every)(*primals)


def func_jvp(function, *primals):
    primals = tuple(primal.clone() for primal in primals)
    return torch.func.jvp(function, primals, tuple(primal.flip(-1) for primal in primals))


def dual_tensors(function, *primals):
    # Tangents flow under no_grad too.
    with torch.no_grad(), forward_ad.dual_level():
        duals = [forward_ad.make_dual(primal, primal.flip(-1)) for primal in primals]
        return tuple(forward_ad.unpack_dual(function(*duals)))


def per_sample_gradients(function, first, *rest):
    dims = (0, *[None] * len(rest))
    return torch.vmap(lambda *args: func_grad(function, *args), dims)(
        torch.stack([first, -first]), *rest
    )


def hessian_vector_product(function, *primals):
    return func_jvp(lambda *args: func_grad(function, *args), *primals)[1]


@typical_gradient_cases
@pytest.mark.parametrize("transform", [func_grad, func_jvp, dual_tensors])
def test_first_order_transforms(case, transform, device):
    args = case.args(device, torch.bfloat16)
    ours, pytorch = on_tensors(case.ours, args), on_tensors(case.pytorch, args)
    primals = floating(args)
    exact = transform(pytorch, *map(to_float64, primals))
    assert_accurate(transform(ours, *primals), transform(pytorch, *primals), exact)


@typical_gradient_cases
@pytest.mark.parametrize("transform", [per_sample_gradients, hessian_vector_product])
def test_nested_transforms(case, transform):
    args = case.args("cpu", torch.float64)
    ours, pytorch = on_tensors(case.ours, args), on_tensors(case.pytorch, args)
    torch.testing.assert_close(
        transform(ours, *floating(args)), transform(pytorch, *floating(args))
    )

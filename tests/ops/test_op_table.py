"""The op table keeps what it has released, and its rows can grow."""

import ctypes
from pathlib import Path

import pytest
import torch

from tests.support import c_api
from torch_kernels._gpu import HOPPER
from torch_kernels.ops._core._support import Backend, Operand, for_call, for_dtype

# One line for each public op, as it was first released. A new op appends its own.
RELEASED = Path(__file__).parents[1] / "fixtures" / "schemas.txt"
SCHEMAS = [torch._C.parse_schema(line) for line in RELEASED.read_text().splitlines()]
ALL_PARAMETERS = -1


def with_parameters(name, count):
    return c_api.core.tk_op_with_parameters(c_api.core.tk_find_op(name.encode()), count)


def describe(arguments):
    return [
        (x.name, str(x.real_type), x.has_default_value(), x.default_value, x.is_write, x.kwarg_only)
        for x in arguments
    ]


def test_every_public_op_has_its_released_schema():
    public = {f"Kernels::{name}" for name in c_api.op_names() if not name.startswith("_")}
    assert {schema.name for schema in SCHEMAS} == public


@pytest.mark.parametrize("released", SCHEMAS, ids=lambda schema: schema.name)
def test_parameters_are_only_appended_with_defaults(released):
    name, count = released.name.removeprefix("Kernels::"), len(released.arguments)
    today = getattr(torch.ops.Kernels, name).default._schema
    assert describe([*today.arguments[:count], *today.returns]) == describe(
        [*released.arguments, *released.returns]
    )
    assert all(each.has_default_value() for each in today.arguments[count:])
    # A C program passes this many values, and says so nowhere.
    assert c_api.core.tk_find_op(name.encode()).contents.parameter_count == count
    assert with_parameters(name, ALL_PARAMETERS).contents.parameter_count == len(today.arguments)


def test_a_call_reads_only_the_parameters_of_its_handle():
    a, plan = c_api._describe(torch.ones(2, 2, dtype=torch.half)), c_api.TkPlan()
    values = (c_api.TkValue * 6)(*[c_api.TkValue(tensor=ctypes.pointer(a))] * 2)
    values[5].integer = -1  # No dtype has these bits.
    assert c_api.core.tk_plan(with_parameters("gemm", 6), values, ctypes.byref(plan)) != 0
    for count in range(2, 6):
        assert c_api.core.tk_plan(with_parameters("gemm", count), values, ctypes.byref(plan)) == 0
        assert plan.outputs[0].dtype.bits == 16


@pytest.mark.parametrize(("name", "count"), [("gemm", 1), ("gemm", 99), ("gemm", -2), ("no", 1)])
def test_there_is_no_handle_for_too_few_or_too_many(name, count):
    assert not with_parameters(name, count)


@pytest.mark.parametrize(
    ("name", "dtype", "arch", "backend", "reason"),
    [
        ("linear", torch.half, 90, Backend.HOPPER, None),
        ("linear", torch.half, 120, Backend.CUBLASLT, "need a Hopper GPU"),
        ("linear", torch.float32, 90, Backend.CUBLASLT, "need float16 or bfloat16"),
        ("linear", torch.int8, 90, Backend.NONE, "x has dtype int8"),
        ("linear", torch.complex64, 90, Backend.NONE, "take no complex64"),
        ("conv2d", torch.half, 80, Backend.NONE, "need a Hopper GPU"),
        ("scaled_gemm", torch.float8_e4m3fn, 90, Backend.HOPPER, None),
        ("rms_norm", torch.float32, 80, Backend.PORTABLE, None),
        ("rms_norm", torch.float64, 90, Backend.NONE, "float64"),
        ("rms_norm", torch.half, 75, Backend.NONE, "sm_80 or newer"),
    ],
)
def test_the_core_names_the_backend_and_why_not_a_better_one(name, dtype, arch, backend, reason):
    found = for_dtype(name, dtype, arch)
    assert found.backend == backend
    assert found.reason is None if reason is None else reason in found.reason


@pytest.mark.parametrize(
    ("name", "head_size", "backend"),
    [
        ("attention", 64, Backend.HOPPER),
        ("attention", 264, Backend.CUBLASLT),
        ("_attention_forward", 264, Backend.NONE),
    ],
)
def test_a_row_may_refuse_a_calls_sizes(name, head_size, backend):
    q = Operand(torch.bfloat16, (2, 3, 5, head_size))
    arguments = (
        q,
        q,
        q,
        None,
        0.0,
        True,
        None,
        False,
        None,
        -1,
        -1,
        False,
        None,
        None,
        0.0,
        None,
        None,
    )
    assert for_call(name, arguments, HOPPER).backend == backend

"""Every op, its counterpart in unfused PyTorch, and the sample inputs that all tests share.

A sample is a function from a `Maker` to the op's positional arguments.
"""

import importlib
import pkgutil
from typing import NamedTuple

import pytest
import torch

import torch_kernels
from tests.op_table import base, batch_norm
from tests.op_table.attention import ATTENTION_SAMPLES, pytorch_attention, twice_differentiable
from tests.op_table.base import (
    ACTIVATIONS,
    GELU,
    GELU_TANH,
    HALF_DTYPES,
    NONE,
    RELU,
    SILU,
    GpuMaker,
    Maker,
    Op,
)
from tests.op_table.products import (
    GEMM_SAMPLES,
    LINEAR_SAMPLES,
    pytorch_activation_backward,
    pytorch_gelu,
    pytorch_gemm,
    pytorch_linear,
    pytorch_linear_forward,
)

_MODULES = [importlib.import_module(m.name) for m in pkgutil.iter_modules(__path__, f"{__name__}.")]
OPS = tuple(op for family in _MODULES if family is not base for op in family.OPS)
DIFFERENTIABLE_OPS = tuple(op for op in (*OPS, *batch_norm.FUNCTIONS) if op.differentiable)
NATIVE_OPS = tuple(op for op in OPS if op.backend is None)


class Case(NamedTuple):
    op: Op
    sample: str

    @property
    def ours(self):
        return self.op.function or getattr(torch.ops.Kernels, self.op.name).default

    @property
    def pytorch(self):
        return self.op.pytorch

    def args(self, device, dtype, seed=0):
        return self.op.samples[self.sample](Maker(device, dtype, seed))


def _parametrize(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: f"{case.op.name}-{case.sample}")


every_case = _parametrize([Case(op, name) for op in OPS for name in op.samples])
native_cases = _parametrize([Case(op, name) for op in NATIVE_OPS for name in op.samples])
typical_cases = _parametrize([Case(op, name) for op in OPS for name in op.typical])
every_gradient_case = _parametrize(
    [Case(op, name) for op in DIFFERENTIABLE_OPS for name in op.samples]
)
# On the CPU an op whose kernels are in Python runs the reference of its native twin.
distinct_cpu_gradient_cases = _parametrize(
    [
        Case(op, name)
        for op in DIFFERENTIABLE_OPS
        for name in (op.typical if op.backend else op.samples)
    ]
)
typical_gradient_cases = _parametrize(
    [Case(op, name) for op in DIFFERENTIABLE_OPS for name in op.typical]
)


def dtypes(*choices):
    return pytest.mark.parametrize("dtype", choices, ids=lambda dtype: str(dtype).split(".")[1])

"""The op table's samples, as models for TVM."""

from typing import NamedTuple

import torch

import tvm_bridge
from tests.op_table import Case
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.tvm_models import Function


class Samples(NamedTuple):
    """Many cases as one model, which has each of their tensors as an input."""

    cases: list[Case]
    arguments: list[tuple]

    @classmethod
    def of(cls, op, names, device, *dtypes):
        return cls.of_cases([Case(op, name) for name in names], device, *dtypes)

    @classmethod
    def of_cases(cls, cases, device, *dtypes):
        pairs = [(case, dtype) for case in cases for dtype in dtypes]
        arguments = [case.args(device, dtype) for case, dtype in pairs]
        return cls([case for case, _ in pairs], arguments)

    @property
    def tensors(self):
        return [arg for args in self.arguments for arg in args if torch.is_tensor(arg)]

    def run(self, *tensors):
        remaining = iter(tensors)
        return [
            case.ours(*(next(remaining) if torch.is_tensor(arg) else arg for arg in args))
            for case, args in zip(self.cases, self.arguments, strict=True)
        ]

    def compile(self, target):
        return tvm_bridge.compile(Function(self.run), self.tensors, target)

    def assert_accurate(self, results):
        for case, args, ours in zip(self.cases, self.arguments, results, strict=True):
            exact = case.pytorch(*map(to_float64, args))
            what = f"{case.op.name} of {case.sample} in {args[0].dtype}"
            assert_accurate(ours, case.pytorch(*args), exact, what)

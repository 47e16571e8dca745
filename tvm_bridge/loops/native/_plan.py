"""What the host decides for each call, as a program that is compiled beside the kernel."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torch_kernels_common.user_kernels import TracedCall
from tvm_bridge.loops._compiled import Workspace
from tvm_bridge.loops._expressions import (
    TRUE,
    Expr,
    Type,
    all_of,
    cast,
    constant,
    either,
    equal,
    load,
    negation,
    select,
    size,
    substitute,
)
from tvm_bridge.loops._op import KernelOp, as_traced, first_stores
from tvm_bridge.loops._statements import SCRATCH, Program, Store, scalar
from tvm_bridge.loops._variant import Variant
from tvm_bridge.loops.analysis._bounds import LIMITS
from tvm_bridge.loops.analysis._guards import when_fast, when_safe
from tvm_bridge.loops.native._sizes import fixed_size, output_shapes


class Planner:
    """
    Attributes:
        values: The traced tensor or the scalar of each parameter, by its name.
    """

    def __init__(self, call: TracedCall) -> None:
        self.op: KernelOp = call.op.python_kernel
        values = self.op.in_order(call.arguments, call.outputs)
        self.variant: Variant = self.op.variant_for(values)
        parameters = self.variant.program.parameters
        self.values = {x.name: value for x, value in zip(parameters, values, strict=True)}

        # Each size and integer argument, in terms of the dynamic sizes of the inputs.
        self._given = {
            scalar(x): constant(int(self.values[x.name]))
            for x in parameters
            if x.dtype in ("int", "bool") and x.rank is None
        }
        # The first of those that were equal in the trace. ONNX Runtime does not hold them to that.
        self._twins: dict[Expr, Expr] = {}
        first: dict[Any, Expr] = {}
        for name in self.op.inputs:
            for i, length in enumerate(getattr(self.values[name], "shape", ())):
                leaf, fixed = size(name, i), fixed_size(length)
                self._given[leaf] = leaf if fixed is None else constant(fixed)
                if fixed is None:
                    self._twins[leaf] = first.setdefault(length.node.expr, leaf)
        for name, shape in zip(self.op.outputs, output_shapes(call), strict=True):
            for i, length in enumerate(shape):
                self._given[size(name, i)] = substitute(length, self._given)

    def program(self, device: str, workspace: Workspace) -> Program:
        """It stores the words that `torch_kernels_common.user_kernels` lists."""
        is_fast, may_fail = self._verdict(device)
        versions = [workspace.version(is_fast=flag) for flag in (True, False)]
        more = max(workspace.scratch_words[x] for x in versions)
        words = [is_fast, may_fail, constant(1 + more) if more else may_fail]
        for name in self.op.outputs:
            shape, filled = self._shape(name), first_stores(self.variant, name)
            needs_zeros = TRUE if filled is None else negation(all_of(map(equal, filled, shape)))
            counts = (constant(workspace.temporaries[x].count(name)) for x in versions)
            words += [needs_zeros, select(is_fast, *counts), *shape]
        stores = (
            Store(
                load(SCRATCH, Type.INT, [constant(i)]), cast(substitute(x, self._given), Type.INT)
            )
            for i, x in enumerate(words)
        )
        return dataclasses.replace(self.variant.program, body=tuple(stores))

    def _shape(self, tensor: str) -> list[Expr]:
        return [size(tensor, i) for i in range(self.values[tensor].ndim)]

    def _verdict(self, device: str) -> tuple[Expr, Expr]:
        """Whether the fast version runs, and whether it or the other may report an error."""
        traced = as_traced(list(self.values.values()))
        if not any(isinstance(each, tuple) and None in each for each in traced):
            verdict = self.variant.judge(device)(traced)  # Raises an error that is certain.
            if not self._twins:
                return constant(verdict.is_fast), constant(verdict.may_fail)

        contract = self.variant.contract
        known: Mapping[Expr, Expr] = {x: substitute(y, self._twins) for x, y in self._given.items()}
        as_in_trace = all_of(equal(*pair) for pair in self._twins.items())
        shapes = [self._shape(x) for x, value in self.values.items() if isinstance(value, Tensor)]
        is_fast = all_of([as_in_trace, when_fast(contract, known, shapes, LIMITS[device])])
        is_safe = either(is_fast, all_of([as_in_trace, when_safe(contract, known)]))
        return is_fast, either(constant(contract.at_run_time.may_fail), negation(is_safe))

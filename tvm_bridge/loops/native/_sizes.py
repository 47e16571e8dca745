"""The sizes of an op's outputs, as expressions of those of its inputs."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from torch_kernels._torch_compat import FakeTensorMode
from torch_kernels_common.user_kernels import TracedCall
from tvm_bridge.loops._expressions import Expr, Type, apply, constant, size
from tvm_bridge.loops._op import traced_size

# By the names of SymPy's classes, and of those that PyTorch adds.
_OPERATIONS = {
    "Add": "add",
    "Mul": "mul",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Max": "max",
    "Min": "min",
    "Pow": "power",
    "PowByNatural": "power",
}


def output_shapes(call: TracedCall) -> list[list[Expr]]:
    """Traces the op again, with a symbol for each dynamic size of an input.

    In the model's own trace, both may be expressions of sizes that the kernel never sees.
    """
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    arguments: list[Any] = [
        _with_own_symbols(x, mode) if isinstance(x, Tensor) else x for x in call.arguments
    ]
    leaves = {
        length.node.expr: size(name, i)
        for name, tensor in zip(call.op.python_kernel.inputs, arguments, strict=True)
        for i, length in enumerate(getattr(tensor, "shape", ()))
        if isinstance(length, torch.SymInt)
    }
    with mode, torch.no_grad():
        outputs = call.op(*arguments)
    return [
        [constant(x) if isinstance(x, int) else _from_sympy(x.node.expr, leaves) for x in y.shape]
        for y in ([outputs] if isinstance(outputs, Tensor) else outputs)
    ]


def fixed_size(length: Any) -> int | None:
    is_fixed = isinstance(length, int) or length.node.expr.is_number
    return int(length) if is_fixed else None


def _with_own_symbols(tensor: Tensor, mode: FakeTensorMode) -> Tensor:
    fixed = list(map(fixed_size, tensor.shape))
    kinds = [DimDynamic.DYNAMIC if x is None else DimDynamic.STATIC for x in fixed]
    # Tracing would make a constant of a size below 2.
    shape = [
        max(traced_size(length) or 0, 2) if x is None else x
        for length, x in zip(tensor.shape, fixed, strict=True)
    ]
    context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
    symbolic = mode.from_tensor(torch.empty(shape, device="meta"), symbolic_context=context)
    with mode:
        return torch.empty(symbolic.shape, dtype=tensor.dtype, device=tensor.device)


def _from_sympy(value: Any, leaves: Mapping[Any, Expr]) -> Expr:
    if value.is_Integer:
        return constant(int(value))
    if value in leaves:
        return leaves[value]
    if (op := _OPERATIONS.get(type(value).__name__)) is None:
        raise NotImplementedError(
            f"the size of an output has {value}, but needs to follow from the inputs' sizes by "
            "integer arithmetic, such as (n + 1) // 2"
        )
    operands = (_from_sympy(each, leaves) for each in value.args)
    return functools.reduce(lambda a, b: apply(op, Type.INT, a, b), operands)

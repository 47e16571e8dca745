"""Emits Relax for traced values, with PyTorch's dtypes and sizes."""

import functools
import json
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import tvm
from torch import Tensor, fx
from tvm import relax, te, tirx

from tvm_bridge.importing._float8 import FLOAT8, from_float8, to_float8
from tvm_bridge.loops.codegen._scalars import convert
from tvm_bridge.runtime._checks import RAISE_REPORTED
from tvm_bridge.runtime._errors import REPORTED_BITS, Site
from tvm_bridge.runtime._tensors import to_tvm

# A float32 sum of more terms than this would lose the later ones.
_LONGEST_FLOAT32_SUM = 2**14

# So many threads share a check, and each reports in a word of its own.
_CHECKING_THREADS = 1024

_SIZE_OPERATORS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": tirx.max,
    "Min": tirx.min,
    "Equality": tirx.EQ,
    "Unequality": tirx.NE,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": tirx.all,
    "Or": tirx.any,
}


class Emitter:
    """
    Attributes:
        node: The call that is being translated.
    """

    node: fx.Node

    def __init__(self, builder: relax.BlockBuilder) -> None:
        self.builder = builder
        self._symbols: dict[str, Any] = {}
        self._reports: list[tuple[Any, Sequence[Site], Mapping[str, Sequence[Any]]]] = []

    def __call__(self, expression: Any) -> Any:
        return self.builder.emit(expression)

    def compute(self, shape: Iterable[Any], element: Callable[..., Any], *operands: Any) -> Any:
        """A tensor of `element(indices, *operands)`. Dynamic sizes must come as operands too."""
        name = getattr(self.node.target, "__name__", "").partition(".")[0].strip("_")

        def define(sizes: list[Any], *tensors: Any) -> Any:
            return te.compute(sizes, lambda *at: element(list(at), *tensors), f"T_{name}")

        def operand(x: Any) -> Any:
            # A parameter's name, such as 0.weight, would reach the kernel's source.
            if type(x) is relax.Var:
                return self(x)
            return self.size(x) if isinstance(x, torch.SymInt) else x

        given = map(operand, operands)
        return self.builder.emit_te(define, self.sizes(shape), *given, primfunc_name_hint=name)

    def map(self, function: Callable[..., Any], tensor: Any, *sizes: Any) -> Any:
        return self.compute(
            shape_of(tensor), lambda at, x, *rest: function(x(*at), *rest), tensor, *sizes
        )

    def cast(self, value: Any, dtype: str) -> Any:
        if dtype_of(value) == dtype:
            return value
        if dtype_of(value) == FLOAT8:
            return self.cast(from_float8(self.builder, value), dtype)
        if dtype == FLOAT8:
            return to_float8(self.builder, self.cast(value, "float32"))
        return self.map(lambda x: convert(x, dtype), value)

    def widen(self, value: Any) -> Any:
        return self.cast(value, accumulator(dtype_of(value)))

    def widen_for_sum(self, value: Any, terms: Any) -> Any:
        is_short = isinstance(terms, int | tirx.IntImm) and int(terms) <= _LONGEST_FLOAT32_SUM
        is_float = "float" in dtype_of(value)
        return self.cast(value, "float64") if is_float and not is_short else self.widen(value)

    def reshape(self, value: Any, shape: Iterable[Any]) -> Any:
        return self(relax.op.reshape(value, self.sizes(shape)))

    def full(self, out: Tensor, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return self.compute(out.shape, lambda _, size: size, value)
        exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        dtype = torch.float32 if dtype_name(out.dtype) == FLOAT8 else out.dtype
        constant = relax.const(to_tvm(exact.to(dtype)))
        return self(relax.op.broadcast_to(constant, self.sizes(out.shape)))

    def require(
        self, tensor: Any, holds: Callable[..., Any], error: type, message: str, size: Any = 0
    ) -> None:
        """Makes the model raise unless `holds(element, size)` for all of an integer tensor.

        `message` may have the fields `value` and `size`.
        """
        half = 2 ** (REPORTED_BITS - 1)

        def report(at: list[Any], flat: Any, size: Any) -> Any:
            turn = te.reduce_axis((index(0), tirx.ceildiv(flat.shape[0], threads)), "turn")
            position = tirx.min(turn.var * threads + at[0], flat.shape[0] - 1)
            value = convert(flat(position), "int64")
            word = tirx.min(tirx.max(value, index(-half)), index(half - 1)) + index(3 * half)
            return te.max(tirx.Select(holds(value, size), index(0), word), axis=turn)

        if is_empty(shape_of(tensor)):
            return
        count = math.prod(shape_of(tensor), start=index(1))
        threads = min(getattr(count, "value", _CHECKING_THREADS), _CHECKING_THREADS)
        words = self.compute([threads], report, self.reshape(tensor, [count]), self.size(size))
        text = f"{describe(self.node)}: {message.replace('{size}', '{shapes[size][0]}')}"
        self.report(words, [Site("", 0, "", error.__name__, text)], {"size": [size]})

    def report(self, words: Any, sites: Sequence[Site], shapes: Mapping[str, Any]) -> None:
        """Makes the model raise at one of `sites`, if a word of this vector is not zero."""
        self._reports.append((words, sites, shapes))

    def reported_words(self) -> Any:
        return relax.op.concat([word for word, _, _ in self._reports]) if self._reports else None

    def raise_reported(self, words: Any) -> None:
        checks = [
            {"words": int(shape_of(x)[0]), "sites": list(map(vars, sites)), "shapes": list(shapes)}
            for x, sites, shapes in self._reports
        ]
        sizes = [
            relax.ShapeExpr(self.sizes(x)) for *_, each in self._reports for x in each.values()
        ]
        arguments = [words, tvm.ir.StringImm(json.dumps(checks)), *sizes]
        self(relax.Call(relax.ExternFunc(RAISE_REPORTED), arguments, ty_args=[relax.TupleType([])]))

    def type_of(self, traced: Tensor) -> Any:
        return relax.TensorType(self.sizes(traced.shape), dtype_name(traced.dtype))

    def sizes(self, shape: Iterable[Any]) -> list[Any]:
        return list(map(self.size, shape))

    def size(self, size: Any) -> Any:
        if isinstance(size, torch.SymInt | torch.SymBool):
            return self._expression(size.node.expr)
        return index(size) if isinstance(size, int) else size

    def _expression(self, formula: Any) -> Any:
        """A SymPy formula of sizes, in TVM's terms."""
        if formula.is_Integer:
            return index(int(formula))
        if formula.is_Symbol:
            return self._symbols.setdefault(formula.name, tirx.Var(formula.name, "int64"))
        if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
            return functools.reduce(operator.mul, [self._expression(formula.base)] * formula.exp)
        if (combine := _SIZE_OPERATORS.get(type(formula).__name__)) is None:
            raise NotImplementedError(f"the size {formula} is not integer arithmetic")
        return functools.reduce(combine, map(self._expression, formula.args))


def describe(node: fx.Node) -> str:
    """The operator, and the innermost module that calls it."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f"{node.target} (in {paths[-1]})" if paths else str(node.target)


def index(value: int) -> Any:
    return tirx.IntImm("int64", value)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def accumulator(dtype: str) -> str:
    """What arithmetic on `dtype` is done in."""
    if dtype in ("bool", "uint8", "int8", "int16"):
        return "int32"
    return "float32" if dtype in ("float16", "bfloat16", FLOAT8) else dtype


def dtype_of(value: Any) -> str:
    return str(value.ty.dtype.dtype)


def shape_of(value: Any) -> list[Any]:
    return list(value.ty.shape.values)


def is_empty(shape: Iterable[Any]) -> bool:
    return any(isinstance(size, int | tirx.IntImm) and int(size) == 0 for size in shape)


def broadcast(tensor: Any, at: Sequence[Any], shape: Sequence[Any]) -> Any:
    """The element of a TE tensor that stands at `at` when it is broadcast to `shape`."""

    def is_one(size: Any) -> bool:
        return isinstance(size, int | tirx.IntImm) and int(size) == 1

    first = len(at) - len(tensor.shape)
    axes = zip(at[first:], tensor.shape, shape[first:], strict=True)
    return tensor(*(index(0) if is_one(x) and not is_one(full) else i for i, x, full in axes))

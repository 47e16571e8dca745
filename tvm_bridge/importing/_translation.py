"""Translates a decomposed graph into a Relax function, node by node.

TVM's converters do most of it. Around them, this file restores PyTorch's dtypes: half-precision
arithmetic is done in float32 and rounded once, and every result has the dtype that was traced.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import tvm
from torch import Tensor, fx
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from torch_kernels.ops._registration import ROWS
from tvm_bridge.importing._float8 import FLOAT8, from_float8, to_float8
from tvm_bridge.importing._our_ops import LIBRARY_PREFIX, all_arguments, op_name
from tvm_bridge.loops._inline import inline

aten = torch.ops.aten

_HALF_DTYPES = ("float16", "bfloat16")

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
_SCALED_PRODUCTS = (aten.addmm.default, aten.baddbmm.default)

# What computes, but is not tagged as pointwise.
_ACCUMULATING = {
    aten._adaptive_avg_pool2d,
    aten._adaptive_avg_pool3d,
    aten._log_softmax,
    aten._softmax,
    aten.avg_pool2d,
    aten.avg_pool3d,
    aten.cumprod,
    aten.cumsum,
    aten.gelu,
    aten.linalg_vector_norm,
    aten.mean,
    aten.native_group_norm,
    aten.prod,
    aten.sum,
    aten.upsample_bilinear2d,
    aten.var,
}

# TVM gives the first result of these, and zeros or nothing for the others.
_FIRST_RESULT_ONLY = {
    aten.max_pool2d_with_indices,
    aten.max_pool3d_with_indices,
    aten.native_group_norm,
}

_SIZE_OPERATORS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": tvm.tirx.max,
    "Min": tvm.tirx.min,
}


def translate(
    graph: fx.Graph,
    inputs: Mapping[str, Sequence[fx.Node]],
    attrs: Mapping[str, Any],
    callees: dict[Any, Any],
) -> relax.Function:
    """A function that returns the graph's output tensors: one alone, or several as a tuple.

    `inputs` names each parameter, and lists the placeholders that stand for it. The TIR
    functions that it calls are added to `callees`.
    """
    translator = _Translator(callees)
    translator.reject_unsupported(graph)
    return translator.translate(graph, inputs, attrs)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _Translator:
    def __init__(self, callees: dict[Any, Any]) -> None:
        self.callees = callees
        self.builder = relax.BlockBuilder()
        self.importer = ExportedProgramImporter()
        self.importer.block_builder = self.builder
        self.values: dict[fx.Node, Any] = self.importer.env
        self.symbols: dict[str, Any] = {}
        self.converters: dict[Any, Callable[[fx.Node], Any]] = {
            **dict.fromkeys(ROWS, self.call_library),
            **dict.fromkeys(_PRODUCTS, self.product),
            **dict.fromkeys(_SCALED_PRODUCTS, self.scaled_product),
            aten.convolution.default: self.convolution,
            aten.silu_backward.default: self.silu_backward,
            aten.embedding.default: self.embedding,
            aten.gather.default: self.gather,
            aten.amax.default: self.amax,
            aten.scalar_tensor.default: self.scalar_tensor,
            aten.clamp.default: self.clamp,
            aten.div.Tensor_mode: self.divide,
            aten.slice.Tensor: self.slice,
            aten.select.int: self.select,
            aten.index_select.default: self.select,
            aten.index.Tensor: self.index,
            # Every result is cast to its traced dtype.
            aten._to_copy.default: self.first_argument,
            aten.clone.default: self.first_argument,
        }

    def reject_unsupported(self, graph: fx.Graph) -> None:
        calls = [node for node in graph.nodes if node.op == "call_function"]
        missing = {str(node.target): node for node in reversed(calls) if not self.supports(node)}
        if missing:
            listed = ", ".join(map(_describe, reversed(missing.values())))
            raise NotImplementedError(f"TVM cannot import {listed}")

    def supports(self, node: fx.Node) -> bool:
        target: Any = node.target
        if hasattr(target, "python_kernel"):
            return True
        if target in self.converters or isinstance(node.meta.get("val"), torch.SymInt):
            return True
        # TVM looks converters up by name alone, so it would take any `linear` for aten's.
        if getattr(target, "namespace", "aten") != "aten":
            return False
        # TVM turns random numbers into constants, and dropout into nothing.
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
            return False
        if _packet(node) in _FIRST_RESULT_ONLY and any(u.args[1] and u.users for u in node.users):
            return False
        return target.__name__ in self.importer.convert_map

    def translate(
        self, graph: fx.Graph, inputs: Mapping[str, Sequence[fx.Node]], attrs: Mapping[str, Any]
    ) -> relax.Function:
        parameters = []
        for name, nodes in inputs.items():
            parameters.append(relax.Var(name, self.type_of(nodes[0].meta["val"])))
            self.values.update(dict.fromkeys(nodes, parameters[-1]))
        with self.builder.function("main", parameters, dict(attrs)):
            with self.builder.dataflow():
                for node in graph.nodes:
                    if node.op == "call_function":
                        self.values[node] = self.convert(node)
                results = [self.values[node] for node in output_tensors(graph)]
                output = self.builder.emit_output(
                    results[0] if len(results) == 1 else relax.Tuple(results)
                )
            self.builder.emit_func_output(output)
        return self.builder.get()["main"]

    def convert(self, node: fx.Node) -> Any:
        traced = node.meta.get("val")
        try:
            if isinstance(traced, torch.SymInt):
                return self.size(traced)
            if not isinstance(traced, Tensor):
                return self.call(node)
            if _is_empty(traced):
                return self.empty(traced)
            return self.as_traced(self.builder.normalize(self.call(node)), traced)
        # TVM's converters fail with errors of every type, which do not say where.
        except Exception as error:
            raise NotImplementedError(f"TVM cannot import {_describe(node)}: {error}") from error

    def call(self, node: fx.Node) -> Any:
        """Only our library gets FP8 operands. TVM's kernels convert even those that they move."""
        narrow = {
            operand: self.values[operand]
            for operand in node.all_input_nodes
            if getattr(operand.meta.get("val"), "dtype", None) == torch.float8_e4m3fn
            if node.target not in ROWS
        }
        self.values.update({each: self.cast(value, "float32") for each, value in narrow.items()})
        is_kernel = hasattr(node.target, "python_kernel")
        result = self.converters.get(
            node.target, self.inline if is_kernel else self.convert_with_tvm
        )(node)
        self.values.update(narrow)
        return result

    def as_traced(self, value: Any, traced: Tensor) -> Any:
        """TVM's own formula for a dynamic size may be one that it cannot compare with others."""
        shape = list(map(self.size, traced.shape))
        inferred, analyzer = value.ty.shape, tvm.sym.Analyzer()
        if not isinstance(inferred, relax.ShapeExpr):
            value = self.builder.match_cast(value, relax.TensorType(shape, _dtype_of(value)))
        elif not all(map(analyzer.can_prove_equal, inferred.values, relax.ShapeExpr(shape).values)):
            # Not match_cast: TVM crashes on one that equates n with min(n, 512).
            value = self.emit(relax.op.reshape(value, shape))
        return self.cast(value, dtype_name(traced.dtype))

    def convert_with_tvm(self, node: fx.Node) -> Any:
        originals = {operand: self.values[operand] for operand in node.all_input_nodes}
        if _computes(node):
            for operand, value in originals.items():
                self.values[operand] = self.widen(value, operand, node)
        target: Any = node.target
        result = self.importer.convert_map[target.__name__](node)
        self.values.update(originals)
        return result

    def widen(self, value: Any, operand: fx.Node, node: fx.Node) -> Any:
        """An operand of `node`, in the dtype that PyTorch computes in."""
        traced, result = operand.meta.get("val"), node.meta.get("val")
        if isinstance(traced, torch.SymInt) and torch.Tag.pointwise in _tags(node):
            traced, value = torch.empty((), dtype=torch.int64), self.scalar(value)
        is_condition = _packet(node) is aten.where and operand is node.args[0]
        if not isinstance(traced, Tensor) or is_condition:
            return value
        dtype = traced.dtype
        if isinstance(result, Tensor) and result.dtype != torch.bool:
            dtype = torch.promote_types(dtype, result.dtype)
        elif any(isinstance(argument, float) for argument in node.args):
            if dtype.is_floating_point:
                return value  # A comparison rounds its scalar to the tensor's dtype.
            dtype = torch.float32
        return self.cast(value, _accumulator(dtype_name(dtype)))

    def call_library(self, node: fx.Node) -> Any:
        traced = node.meta["val"]
        types = self.type_of(traced) if isinstance(traced, Tensor) else [*map(self.type_of, traced)]
        arguments = list(map(self.packed_argument, all_arguments(node)))
        return self.emit(relax.call_dps_packed(LIBRARY_PREFIX + op_name(node), arguments, types))

    def inline(self, node: fx.Node) -> Any:
        target: Any = node.target
        arguments = [
            *node.args,
            *map(node.kwargs.get, target.python_kernel.inputs[len(node.args) :]),
        ]
        inputs = [x.meta["val"] if isinstance(x, fx.Node) else x for x in arguments]
        operands = [self.values[x] for x in arguments if isinstance(x, fx.Node)]
        traced = node.meta["val"]
        outputs = [traced] if isinstance(traced, Tensor) else traced
        results = inline(
            target.python_kernel,
            self.builder,
            self.callees,
            inputs,
            operands,
            outputs,
            self.type_of,
        )
        return results[0] if isinstance(traced, Tensor) else self.emit(relax.Tuple(results))

    def packed_argument(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return self.values[argument]
        if argument is None:
            return relax.op.null_value()
        if isinstance(argument, torch.dtype):
            return tvm.ir.StringImm(dtype_name(argument))
        if isinstance(argument, float):
            return relax.prim_value(tvm.tirx.FloatImm("float64", argument))
        return relax.prim_value(int(argument))

    def product(self, node: fx.Node) -> Any:
        a, b = self.importer.retrieve_args(node)[-2:]
        dtype = _accumulator(_dtype_of(a))
        if _is_empty(node.all_input_nodes[-1].meta["val"]):
            return self.emit(relax.op.zeros(list(map(self.size, node.meta["val"].shape)), dtype))
        return self.emit(relax.op.matmul(a, b, out_dtype=dtype))

    def scaled_product(self, node: fx.Node) -> Any:
        alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
        out = self.scale(self.product(node), alpha)
        if beta == 0:
            return out
        addend = self.cast(self.first_argument(node), _dtype_of(out))
        return self.emit(relax.op.add(out, self.scale(addend, beta)))

    def convolution(self, node: fx.Node) -> Any:
        """TVM's converter accumulates in float32 whatever the operands, so the bias must match."""
        bias = node.args[2]
        if not isinstance(bias, fx.Node):
            return self.convert_with_tvm(node)
        original = self.values[bias]
        self.values[bias] = self.cast(original, _accumulator(_dtype_of(original)))
        out = self.convert_with_tvm(node)
        self.values[bias] = original
        return out

    def embedding(self, node: fx.Node) -> Any:
        """A bad index gives NaNs if the table can hold them, where TVM would read out of bounds."""
        table, indices = self.importer.retrieve_args(node)[:2]
        rows = self.emit(relax.op.take(table, indices, 0, mode="clip"))
        if not node.meta["val"].is_floating_point():
            return rows
        is_valid = self.is_in_range(indices, node.all_input_nodes[0].meta["val"].shape[0])
        return self.nan_unless(self.emit(relax.op.expand_dims(is_valid, -1)), rows)

    def gather(self, node: fx.Node) -> Any:
        """Likewise, among floating values."""
        traced = node.all_input_nodes[0].meta["val"]
        if not traced.is_floating_point() or traced.dim() == 0:
            return self.convert_with_tvm(node)
        x, dim, indices = self.importer.retrieve_args(node)[:3]
        is_valid = self.is_in_range(indices, traced.shape[dim])
        safe = self.emit(relax.op.where(is_valid, indices, relax.const(0, _dtype_of(indices))))
        values = self.emit(relax.op.gather_elements(x, safe, dim % traced.dim()))
        return self.nan_unless(is_valid, values)

    def is_in_range(self, indices: Any, size: int | torch.SymInt) -> Any:
        indices, end = self.cast(indices, "int64"), self.scalar(self.size(size))
        return self.emit(relax.op.logical_and(indices >= self.scalar(0), indices < end))

    def nan_unless(self, condition: Any, values: Any) -> Any:
        """In float32 at least: TVM's CUDA source for a bfloat16 NaN does not compile."""
        values = self.cast(values, _accumulator(_dtype_of(values)))
        nan = relax.const(math.nan, _dtype_of(values))
        return self.emit(relax.op.where(condition, values, nan))

    def amax(self, node: fx.Node) -> Any:
        """TVM has no converter for it. Its maximum passes over NaNs, and starts above -inf."""
        given = list(self.importer.retrieve_args(node))
        x, dims, keepdim = given + [None, [], False][len(given) :]
        x, axes = self.cast(x, _accumulator(_dtype_of(x))), list(dims) or None
        peak = self.emit(relax.op.max(x, axes, keepdim))
        if not node.meta["val"].is_floating_point():
            return peak

        def is_any(condition: Any) -> Any:
            return self.cast(
                self.emit(relax.op.max(self.cast(self.emit(condition), "int32"), axes, keepdim)),
                "bool",
            )

        lowest = relax.const(-math.inf, _dtype_of(x))
        peak = self.emit(relax.op.where(is_any(x > lowest), peak, lowest))
        return self.nan_unless(self.emit(relax.op.logical_not(is_any(relax.op.isnan(x)))), peak)

    def clamp(self, node: fx.Node) -> Any:
        """TVM's converter drops NaNs, and makes an infinity of an absent or dynamic bound."""
        if node.meta["val"].is_floating_point():
            x, out = self.first_argument(node), self.convert_with_tvm(node)
            x = self.cast(x, _dtype_of(out))
            return self.emit(relax.op.where(self.emit(relax.op.isnan(x)), x, out))
        x, *bounds = self.importer.retrieve_args(node)
        x = self.cast(x, "int64")
        for limit, bound in zip((relax.op.maximum, relax.op.minimum), bounds, strict=False):
            if bound is not None:
                x = self.emit(limit(x, self.scalar(bound)))
        return x

    def divide(self, node: fx.Node) -> Any:
        """TVM's converter gives a number its own dtype, which then does not match the tensor's."""
        dtype = _accumulator(dtype_name(node.meta["val"].dtype))
        left, right = (
            self.cast(self.widen(self.values[x], x, node), dtype)
            if isinstance(x, fx.Node)
            else relax.const(x, dtype)
            for x in node.args
        )
        mode = node.kwargs.get("rounding_mode")
        if mode == "floor":
            return self.emit(relax.op.floor_divide(left, right))
        quotient = self.emit(relax.op.divide(left, right))  # Of integers, it is truncated.
        is_whole = mode is None or not node.meta["val"].is_floating_point()
        return quotient if is_whole else self.emit(relax.op.trunc(quotient))

    def slice(self, node: fx.Node) -> Any:
        """A slice of dynamic length, which tracing has shown to be in bounds, needs no clamping."""
        given = list(self.importer.retrieve_args(node))
        defaults: list[Any] = [None, 0, 0, None, 1]
        x, dim, start, _, step = given + defaults[len(given) :]
        length, start = node.meta["val"].shape[dim], 0 if start is None else start
        if isinstance(length, int) or not isinstance(start, int) or start < 0 or step != 1:
            return self.convert_with_tvm(node)
        end = start + self.size(length)
        return self.emit(relax.op.strided_slice(x, [dim], [start], [end], assume_inbound=True))

    def select(self, node: fx.Node) -> Any:
        x, dim, index = self.importer.retrieve_args(node)
        if isinstance(index, int):
            index = relax.const(index, "int64")
        elif not isinstance(index.ty, relax.TensorType):
            index = self.scalar(index)
        return self.emit(relax.op.take(x, index, dim, mode="wrap"))

    def index(self, node: fx.Node) -> Any:
        """TVM's converter does not count negative indices from the end."""
        x, indices = self.importer.retrieve_args(node)
        given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
        if any(_dtype_of(index) == "bool" for _, index in given):
            raise NotImplementedError("a mask as an index gives a size that depends on data")
        if len(given) > 1:
            return self.convert_with_tvm(node)
        ((dim, index),) = given
        return self.emit(relax.op.take(x, index, dim, mode="wrap"))

    def silu_backward(self, node: fx.Node) -> Any:
        """TVM has no converter for it, and torch.export will not decompose it."""
        arguments = self.importer.retrieve_args(node)
        grad, x = (self.cast(each, _accumulator(_dtype_of(each))) for each in arguments)
        one, sigmoid = relax.const(1, _dtype_of(x)), self.emit(relax.op.sigmoid(x))
        return self.emit(grad * sigmoid * (one + x * (one - sigmoid)))

    def scalar_tensor(self, node: fx.Node) -> Any:
        """TVM's converter takes no dynamic size."""
        if isinstance(node.args[0], fx.Node):
            return self.scalar(self.first_argument(node))
        return self.convert_with_tvm(node)

    def first_argument(self, node: fx.Node) -> Any:
        return self.importer.retrieve_args(node)[0]

    def empty(self, traced: Tensor) -> Any:
        """A constant where it can be: a GPU cannot launch a kernel over no elements."""
        shape, dtype = list(map(self.size, traced.shape)), dtype_name(traced.dtype)
        if not all(isinstance(size, int) for size in shape):
            return self.emit(relax.op.zeros(shape, dtype))
        if shape[0] == 0:
            return self.emit(relax.const(tvm.runtime.empty(shape, dtype)))
        # TVM cannot load any other empty constant, and would fold its own reshape into one.
        flat, view = relax.const(tvm.runtime.empty([0], dtype)), self.type_of(traced)
        return self.emit(
            relax.call_pure_packed("vm.builtin.reshape", flat, view.shape, ty_args=view)
        )

    def scalar(self, size: Any) -> Any:
        if isinstance(size, int):
            return relax.const(size, "int64")
        alone = self.emit(relax.op.arange(size, size + 1, dtype="int64"))
        return self.emit(relax.op.reshape(alone, []))

    def scale(self, value: Any, factor: Any) -> Any:
        if factor == 1:
            return value
        return self.emit(relax.op.multiply(value, relax.const(factor, _dtype_of(value))))

    def cast(self, value: Any, dtype: str) -> Any:
        if _dtype_of(value) == dtype:
            return value
        if _dtype_of(value) == FLOAT8:
            return self.cast(from_float8(self.builder, value), dtype)
        if dtype == FLOAT8:
            return to_float8(self.builder, self.cast(value, "float32"))
        return self.emit(relax.op.astype(value, dtype))

    def emit(self, expression: Any) -> Any:
        return self.builder.emit(expression)

    def type_of(self, traced: Tensor) -> Any:
        return relax.TensorType(list(map(self.size, traced.shape)), dtype_name(traced.dtype))

    def size(self, size: int | torch.SymInt) -> Any:
        return self.expression(size.node.expr) if isinstance(size, torch.SymInt) else size

    def expression(self, formula: Any) -> Any:
        """A SymPy formula of sizes, in TVM's terms."""
        if formula.is_Integer:
            return int(formula)
        if formula.is_Symbol:
            return self.symbols.setdefault(formula.name, tvm.tirx.Var(formula.name, "int64"))
        first, *rest = map(self.expression, formula.args)
        if formula.is_Pow:
            combine, rest = operator.mul, [first] * (rest[0] - 1)
        else:
            combine = _SIZE_OPERATORS[type(formula).__name__]
        for operand in rest:
            first = combine(first, operand)
        return first


def output_tensors(graph: fx.Graph) -> list[fx.Node]:
    outputs: Any = graph.output_node().args[0]
    return [output for output in outputs if isinstance(output, fx.Node)]


def _accumulator(dtype: str) -> str:
    return "float32" if dtype in _HALF_DTYPES else dtype


def _dtype_of(value: Any) -> str:
    return str(value.ty.dtype.dtype)


def _is_empty(tensor: Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in tensor.shape)


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _tags(node: fx.Node) -> Any:
    return getattr(node.target, "tags", ())


def _computes(node: fx.Node) -> bool:
    return torch.Tag.pointwise in _tags(node) or _packet(node) in _ACCUMULATING


def _describe(node: fx.Node) -> str:
    """The operator, and the innermost module that calls it."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f"{node.target} (in {paths[-1]})" if paths else str(node.target)

"""Translates a decomposed graph into a Relax function, node by node.

TVM's converters do most of it. Every result is given the shape and the dtype that were traced.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import tvm
from torch import Tensor, fx
from tvm import relax

from torch_kernels.ops._registration import ROWS
from tvm_bridge.importing._emitter import Emitter, dtype_name, dtype_of, is_empty, packet
from tvm_bridge.importing._operators import CONVERTERS
from tvm_bridge.importing._our_ops import LIBRARY_PREFIX, all_arguments, op_name
from tvm_bridge.loops._inline import inline

aten = torch.ops.aten

# TVM gives the first result of these, and zeros or nothing for the others.
_FIRST_RESULT_ONLY = {
    aten.max_pool2d_with_indices,
    aten.max_pool3d_with_indices,
    aten.native_group_norm,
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


class _Translator(Emitter):
    def __init__(self, callees: dict[Any, Any]) -> None:
        super().__init__()
        self.callees = callees
        self.converters: dict[Any, Callable[[fx.Node], Any]] = {
            **dict.fromkeys(ROWS, self.call_library),
            **{op: functools.partial(convert, self) for op, convert in CONVERTERS.items()},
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
        if packet(node) in _FIRST_RESULT_ONLY and any(u.args[1] and u.users for u in node.users):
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
            if is_empty(traced):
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
            value = self.builder.match_cast(value, relax.TensorType(shape, dtype_of(value)))
        elif not all(map(analyzer.can_prove_equal, inferred.values, relax.ShapeExpr(shape).values)):
            # Not match_cast: TVM crashes on one that equates n with min(n, 512).
            value = self.emit(relax.op.reshape(value, shape))
        return self.cast(value, dtype_name(traced.dtype))

    def call_library(self, node: fx.Node) -> Any:
        traced = node.meta["val"]
        types = self.type_of(traced) if isinstance(traced, Tensor) else [*map(self.type_of, traced)]
        arguments = list(map(self.packed_argument, all_arguments(node)))
        return self.emit(relax.call_dps_packed(LIBRARY_PREFIX + op_name(node), arguments, types))

    def inline(self, node: fx.Node) -> Any:
        target: Any = node.target
        arguments = all_arguments(node)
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


def output_tensors(graph: fx.Graph) -> list[fx.Node]:
    outputs: Any = graph.output_node().args[0]
    return [output for output in outputs if isinstance(output, fx.Node)]


def _describe(node: fx.Node) -> str:
    """The operator, and the innermost module that calls it."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f"{node.target} (in {paths[-1]})" if paths else str(node.target)

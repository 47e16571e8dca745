"""Translates a decomposed graph into a Relax function, node by node.

Every result is given the shape and the dtype that were traced.
"""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import tvm
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from tvm import relax, tirx

from torch_kernels._torch_compat import tree_leaves
from torch_kernels.ops._core._registration import ROWS
from tvm_bridge.importing._emitter import Emitter, describe, dtype_name, dtype_of, is_empty
from tvm_bridge.importing._float8 import FLOAT8
from tvm_bridge.importing._our_ops import LIBRARY_PREFIX, all_arguments, op_name
from tvm_bridge.importing.primitives import primitive_for
from tvm_bridge.loops._inline import inline
from tvm_bridge.runtime._checks import register_checks

aten = torch.ops.aten

_NUMBERS = torch.SymInt | torch.SymFloat | torch.SymBool

# Only the first result of these is computed.
_FIRST_RESULT_ONLY = (aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)


def translate(
    graph: fx.Graph,
    inputs: Mapping[str, Sequence[fx.Node]],
    in_place: Collection[fx.Node],
    attrs: Mapping[str, Any],
    builder: relax.BlockBuilder,
    name: str,
) -> None:
    """Adds a function that returns the graph's output tensors: one alone, or several as a tuple.

    `inputs` names each parameter, and lists the placeholders that stand for it. The calls
    `in_place` overwrite the argument that they update.
    """
    calls = [node for node in graph.nodes if node.op == "call_function"]
    if missing := {str(node.target): node for node in reversed(calls) if not _is_supported(node)}:
        listed = ", ".join(map(describe, reversed(missing.values())))
        raise NotImplementedError(f"TVM cannot import {listed}")
    register_checks()
    _Translator(builder, in_place).translate(graph, inputs, attrs, name)


def _is_supported(node: fx.Node) -> bool:
    traced = node.meta.get("val")
    if node.target is operator.getitem:
        return True
    if free_unbacked_symbols([x for x in tree_leaves(traced) if x is not None]):
        return False  # A size or a number that depends on data.
    if isinstance(traced, _NUMBERS) or node.target in ROWS or hasattr(node.target, "python_kernel"):
        return True
    if node.target in _FIRST_RESULT_ONLY and any(use.args[1] for use in node.users):
        return False
    return primitive_for(node.target) is not None


class _Translator:
    def __init__(self, builder: relax.BlockBuilder, in_place: Collection[fx.Node]) -> None:
        self.emit = Emitter(builder)
        self.in_place = in_place
        self.values: dict[fx.Node, Any] = {}

    def translate(
        self,
        graph: fx.Graph,
        inputs: Mapping[str, Sequence[fx.Node]],
        attrs: Mapping[str, Any],
        name: str,
    ) -> None:
        builder, parameters = self.emit.builder, []
        for each, nodes in inputs.items():
            parameters.append(relax.Var(each, self.emit.type_of(nodes[0].meta["val"])))
            self.values.update(dict.fromkeys(nodes, parameters[-1]))
        with builder.function(name, parameters, {**attrs, "relax.force_pure": True}):
            with builder.dataflow():
                for node in graph.nodes:
                    if node.op == "call_function" and node not in self.values:
                        self.values[node] = self.convert(node)
                results = [self.values[node] for node in output_tensors(graph)]
                output = builder.emit_output(
                    results[0] if len(results) == 1 else relax.Tuple(results)
                )
                words = self.emit.reported_words()
                words = None if words is None else builder.emit_output(words)
            if words is not None:
                self.emit.raise_reported(words)
            builder.emit_func_output(output)

    def convert(self, node: fx.Node) -> Any:
        traced, self.emit.node = node.meta.get("val"), node
        if isinstance(traced, _NUMBERS):
            return traced
        try:
            if isinstance(traced, Tensor):
                if is_empty(traced.shape):
                    return self.empty(traced)
                return self.as_traced(self.call(node), traced)
            is_unneeded = traced is not None and all(is_empty(each.shape) for each in traced)
            return None if is_unneeded else self.call(node)
        # TVM fails with errors of every type, which do not say where.
        except Exception as error:
            raise NotImplementedError(f"TVM cannot import {describe(node)}: {error}") from error

    def call(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            results: Any = fx.node.map_arg(node.args[0], self.values.__getitem__)
            return self.emit.builder.normalize(results[node.args[1]])
        if node.target in ROWS:
            return self.call_library(node)
        if hasattr(node.target, "python_kernel"):
            return self.inline(node)
        primitive: Any = primitive_for(node.target)
        arguments: Any = fx.node.map_arg(all_arguments(node), self.operand)
        return primitive(self.emit, node.meta.get("val"), *arguments)

    def operand(self, node: fx.Node) -> Any:
        """Only our library gets FP8 operands. TVM's kernels convert even those that they move."""
        value = self.values[node]
        if isinstance(value, torch.SymFloat):
            raise NotImplementedError(f"the number {value} is a float that depends on a size")
        is_float8 = not isinstance(value, _NUMBERS) and dtype_of(value) == FLOAT8
        return self.emit.cast(value, "float32") if is_float8 else value

    def as_traced(self, value: Any, traced: Tensor) -> Any:
        """TVM's own formula for a dynamic size may be one that it cannot compare with others."""
        inferred, shape = value.ty.shape.values, self.emit.sizes(traced.shape)
        is_same = map(tvm.sym.Analyzer().can_prove_equal, inferred, shape)
        if len(inferred) != len(shape) or not all(is_same):
            # Not match_cast: TVM crashes on one that equates n with min(n, 512).
            value = self.emit.reshape(value, shape)
        return self.emit.cast(value, dtype_name(traced.dtype))

    def call_library(self, node: fx.Node) -> Any:
        traced, type_of = node.meta["val"], self.emit.type_of
        types = type_of(traced) if isinstance(traced, Tensor) else [*map(type_of, traced)]
        if (name := op_name(node)) == "linear_cross_entropy":
            self.check_targets(node)
        arguments = list(map(self.packed_argument, all_arguments(node)))
        function = LIBRARY_PREFIX + name
        if node not in self.in_place:
            return self.emit(relax.call_dps_packed(function, arguments, types))
        written = [arguments[position] for position in ROWS[node.target].written]
        if isinstance(traced, Tensor):
            return self.emit(relax.call_pure_packed(function, *arguments, *written, ty_args=types))
        out = relax.call_dps_packed(function, [*arguments, *written], types[-1])
        return [*written, self.emit(out)]

    def check_targets(self, node: fx.Node) -> None:
        """Our kernel gives a NaN for a bad one, where the reference raises."""
        _, weight, target, _, ignored, *_ = all_arguments(node)
        self.emit.require(
            self.values[target],
            lambda x, size: tirx.any(tirx.all(x >= 0, x < size), x == self.emit.size(ignored)),
            IndexError,
            "index {value} is out of bounds for size {size}",
            weight.meta["val"].shape[0],
        )

    def inline(self, node: fx.Node) -> Any:
        target: Any = node.target
        arguments = all_arguments(node)
        inputs = [x.meta["val"] if isinstance(x, fx.Node) else x for x in arguments]
        operands = [self.operand(x) for x in arguments if isinstance(x, fx.Node)]
        traced = node.meta["val"]
        outputs = [traced] if isinstance(traced, Tensor) else traced
        emit = self.emit
        results = inline(
            target.python_kernel, emit.builder, inputs, operands, outputs, emit.type_of, emit.report
        )
        return results[0] if isinstance(traced, Tensor) else results

    def packed_argument(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return self.values[argument]
        if argument is None:
            return relax.op.null_value()
        if isinstance(argument, torch.dtype):
            return tvm.ir.StringImm(dtype_name(argument))
        if isinstance(argument, float):
            return relax.prim_value(tirx.FloatImm("float64", argument))
        return relax.prim_value(int(argument))

    def empty(self, traced: Tensor) -> Any:
        """A constant where it can be: a GPU cannot launch a kernel over no elements."""
        shape, dtype = list(traced.shape), dtype_name(traced.dtype)
        if all(isinstance(size, int) for size in shape) and shape[0] == 0:
            return self.emit(relax.const(tvm.runtime.empty(shape, dtype)))
        # TVM cannot load any other empty constant, and would fold its own reshape into one.
        flat, view = relax.const(tvm.runtime.empty([0], dtype)), self.emit.type_of(traced)
        return self.emit(
            relax.call_pure_packed("vm.builtin.reshape", flat, view.shape, ty_args=view)
        )


def output_tensors(graph: fx.Graph) -> list[fx.Node]:
    outputs: Any = graph.output_node().args[0]
    return [output for output in outputs if isinstance(output, fx.Node)]

"""Tools for replacing nodes with ours.

A dynamic size that was measured is named by its values, as in "2,3". So sizes with one name are
equal, and each has examples.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ort_bridge._format import DOMAIN, VERSION
from torch_kernels_common import c_api

Pattern = Callable[["Editor", ir.Node], None]

FLOATS = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
# For a size that was not measured. Any window of a convolution fits.
_ANY_SIZE = 256


class Declined(Exception):
    """The nodes compute something else, or no kernel of ours serves them."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


def node_type(op_name: str) -> str:
    return "".join(word.capitalize() for word in op_name.split("_"))


@functools.cache
def _op_names() -> dict[str, str]:
    return {node_type(name): name for name in c_api.rows()}


def kind(node: ir.Node | None) -> str:
    """The operator. Ours are in snake case, and those of other domains have their domain."""
    if node is None:
        return ""
    if node.domain == DOMAIN:
        return _op_names()[node.op_type]
    return f"{node.domain}.{node.op_type}".removeprefix(".")


def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if kind(node) in kinds else None


def maker_of(value: ir.Value | None, *kinds: str) -> ir.Node:
    """`made_by`, where nothing else will do."""
    if (node := made_by(value, *kinds)) is None:
        raise Declined
    return node


def inputs_of(node: ir.Node, count: int = 0) -> list[Any]:
    """At least `count`, with None for the absent ones."""
    return [*node.inputs, *[None] * (count - len(node.inputs))]


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def arguments_of(node: ir.Node) -> dict[str, Any]:
    """Those that one of our nodes is given, by name."""
    tensors = zip(c_api.input_names(kind(node)), node.inputs, strict=False)
    return {name: x for name, x in tensors if x is not None} | attributes_of(node)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def is_private(value: ir.Value, *readers: ir.Node) -> bool:
    """Whether nothing else needs it."""
    return not value.is_graph_output() and set(value.consumers()) <= {*readers}


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and not value.is_graph_input()


def values_of(value: Any) -> NDArray[Any]:
    require(is_constant(value))
    array: NDArray[Any] = value.const_value.numpy()
    return array


def scalar(value: ir.Value | None) -> float | None:
    is_one = is_constant(value) and math.prod(shape_of(value)) == 1
    return float(values_of(value).item()) if is_one else None


def shape_of(value: Any) -> tuple[Any, ...]:
    require(value is not None and value.shape is not None and value.dtype is not None)
    return tuple(value.shape)


def example_shape(value: ir.Value, index: int = 0) -> tuple[int, ...]:
    def example(size: Any) -> int:
        measured = str(size).split(",")
        return (
            size if isinstance(size, int) else int(measured[index]) if measured[1:] else _ANY_SIZE
        )

    return tuple(map(example, shape_of(value)))


def total(*sizes: Any) -> Any:
    """Their sum, in each sample."""
    sums = sum(np.array(str(size).split(","), int) for size in sizes)
    return size_named(np.ravel(sums).tolist())


def size_named(examples: Sequence[int]) -> int | str:
    return examples[0] if len(set(examples)) == 1 else ",".join(map(str, examples))


def broadcast(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]


def before_casts(value: ir.Value) -> ir.Value:
    while (cast := made_by(value, "Cast")) and inputs_of(cast)[0].dtype in FLOATS:
        if value.dtype not in FLOATS:
            break
        value = inputs_of(cast)[0]
    return value


class Editor:
    """New nodes go before the one at hand. `narrow` is what float32 is going to become."""

    def __init__(self, model: ir.Model, narrow: ir.DataType | None = None) -> None:
        self.model, self.graph, self._narrow = model, model.graph, narrow
        self._taken = set(ir.convenience.create_value_mapping(self.graph))
        self._constants: dict[Any, ir.Value] = {}
        self._added: list[ir.Node] = []

    def apply(self, *patterns: Pattern) -> None:
        """Each in turn, to every node."""
        for pattern in patterns:
            for node in list(self.graph):
                if node.graph is not None:
                    self._anchor, self._added = node, []
                    with contextlib.suppress(Declined):
                        pattern(self, node)
                    self._prune([node, *self._added])
            self.graph.sort()
        for value in filter(ir.Value.is_initializer, self._constants.values()):
            if not is_used(value):
                del self.graph.initializers[str(value.name)]

    def op(
        self, op_type: str, *inputs: Any, shape: Any = None, dtype: Any = None, **attributes: Any
    ) -> ir.Value:
        """A standard operator. Numbers become constants, and the dtype is the first input's."""
        values = list(map(self._as_value, inputs))
        out = self._new_value(op_type, shape, dtype or values[0].dtype)
        self._add(ir.node(op_type, values, attributes, outputs=[out]))
        return out

    def cast(self, value: ir.Value, dtype: Any) -> ir.Value:
        if value.dtype == dtype:
            return value
        return self.op("Cast", value, to=int(dtype), shape=value.shape, dtype=dtype)

    def transposed(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        shape, order = [shape_of(value)[axis] for axis in order], list(order)
        if earlier := made_by(value, "Transpose"):
            first = earlier.attributes.get_ints("perm", range(len(order))[::-1])
            value, order = inputs_of(earlier)[0], [first[axis] for axis in order]
        if order == sorted(order):
            return value
        if is_constant(value):
            label = "transposed_" + "".join(map(str, order))
            return self.derived(value, label, lambda x: x.transpose(order), shape)
        return self.op("Transpose", value, perm=order, shape=shape)

    def derived(
        self, source: Any, label: str, compute: Callable[[Any], Any], shape: Any, dtype: Any = None
    ) -> ir.Value:
        """A function of a constant. It is computed when it is read, and is not kept."""
        require(is_constant(source))
        stored, dtype = source.const_value, dtype or source.dtype

        def load() -> ir.TensorProtocol:
            return ir.Tensor(np.asarray(compute(stored.numpy()), dtype.numpy(), order="C"))

        lazy = ir.LazyTensor(load, dtype, ir.Shape(shape))
        return self._constant((source, label), f"{source.name}_{label}", lazy)

    def ours(self, op_name: str, *shapes: Any, **arguments: Any) -> Sequence[ir.Value]:
        """One of our nodes, with outputs of these shapes, if a kernel on Hopper would serve it."""
        require(self.backend(op_name, arguments))
        tensors = [arguments.pop(name, None) for name in c_api.input_names(op_name)]
        while tensors[-1] is None:
            tensors.pop()
        numbers = {
            name: each if isinstance(each, float) else int(each)
            for name, each in arguments.items()
            if each is not None
        }
        outputs = [self._new_value(node_type(op_name), x, tensors[0].dtype) for x in shapes]
        self._add(ir.node(node_type(op_name), tensors, numbers, domain=DOMAIN, outputs=outputs))
        self.model.opset_imports[DOMAIN] = VERSION
        return outputs

    def backend(self, op_name: str, arguments: Mapping[str, Any]) -> int:
        def described(name: str, argument: Any) -> Any:
            if not isinstance(argument, ir.Value):
                return argument
            shape, dtype = example_shape(argument), argument.dtype
            require(dtype != ir.DataType.DOUBLE)
            if name == "residual" and op_name == "conv2d_nhwc":
                shape = (1,) * len(shape)  # `_ANY_SIZE` would not be the output's, after a stride.
            if dtype == ir.DataType.FLOAT and name != "attn_mask":
                dtype = self._narrow or dtype
            return c_api.View(dtype.numpy().name, shape)  # type: ignore[union-attr]

        call = {name: described(name, each) for name, each in arguments.items()}
        try:
            return c_api.support(op_name, call, c_api.HOPPER)[0]
        except ValueError:  # The op does not take such operands.
            return 0

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        new = self.cast(new, old.dtype)
        if old.is_graph_output():
            new = self.op("Identity", new, shape=old.shape)
            old.name, new.name = new.name, old.name
            new.doc_string = old.doc_string
            new.metadata_props.update(old.metadata_props)
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
        self._added += filter(None, [old.producer()])

    def _add(self, node: ir.Node) -> None:
        scope = (self._anchor.name or "").rpartition("/")[0]
        node.name = f"{scope}/{node.outputs[0].name}".removeprefix("/" * (not scope))
        self.graph.insert_before(self._anchor, node)
        self._added.append(node)

    def _prune(self, nodes: Iterable[ir.Node | None]) -> None:
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if (
                node is not None
                and node.graph is self.graph
                and not any(map(is_used, node.outputs))
            ):
                pending += [each.producer() for each in node.inputs if each is not None]
                self.graph.remove(node, safe=True)

    def _as_value(self, given: Any) -> Any:
        if given is None or isinstance(given, ir.Value):
            return given
        array = np.asarray(given)
        key = array.dtype, array.shape, array.tobytes()
        return self._constant(key, "constant", ir.Tensor(array))

    def _constant(self, key: Any, stem: str, tensor: Any) -> ir.Value:
        if key not in self._constants:
            self._constants[key] = self._new_value(stem, tensor.shape, tensor.dtype)
            self._constants[key].const_value = tensor
            tensor.name = self._constants[key].name
        self.graph.register_initializer(self._constants[key])
        return self._constants[key]

    def _new_value(self, stem: str, shape: Any, dtype: Any) -> ir.Value:
        name = stem if stem not in self._taken else f"{stem}_{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        shape = None if shape is None else ir.Shape(shape)
        return ir.Value(name=name, shape=shape, type=ir.TensorType(dtype))

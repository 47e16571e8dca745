"""Adds nodes to a graph: beside a given one, or at its top, before any layer has run."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, fx
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from torch_kernels.rewrite.graph._effects import is_pure, is_random
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import aten, calls, is_tensor, needs_gradient, value
from torch_kernels.rewrite.graph._regions import REGION

PRODUCTS = aten.linear, aten.addmm, aten.mm, aten.matmul
_LAYERS = (
    *PRODUCTS,
    *(aten.bmm, aten.einsum, aten.embedding, aten.scaled_dot_product_attention),
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution),
)


class Builder:
    """New nodes go to the top, except inside `before`. The inputs `late` come from a layer."""

    def __init__(self, graph: Graph, late: Collection[Node] = ()) -> None:
        self.graph = graph
        nodes = list(graph.module.graph.nodes)
        self.top = self._place = next(node for node in nodes if node.op != "placeholder")
        self._like = self._first = next(filter(is_tensor, nodes))
        self._early: set[Node] = set()
        for node in nodes:
            is_cheap = node not in late and self._is_cheap(node)
            if is_cheap and self._early.issuperset(node.all_input_nodes):
                self._early.add(node)
        self._at_top: dict[Any, Any] = {}
        self._traces: dict[str, fx.Graph] = {}

    def is_early(self, arg: Any) -> bool:
        """Whether an argument follows from the graph's inputs without any layer, as masks do."""
        return not isinstance(arg, Node) or arg in self._early

    @contextlib.contextmanager
    def before(self, place: Node, like: Node) -> Iterator[None]:
        """`like` gives the new nodes their mode, their checkpoint and their source."""
        outer, (self._place, self._like) = (self._place, self._like), (place, like)
        try:
            yield
        finally:
            self._place, self._like = outer

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.insert(self._place, self._like, op, *args, **kwargs)
        node.meta[REGION] = self._like.meta.get(REGION)
        return node

    def trace(self, function: Callable[..., Any], *args: Any) -> Any:
        """Adds the ops of `function`, whose arguments that are nodes it sees as their values."""
        nodes: list[Node] = []
        map_arg(args, nodes.append)
        key = f"{function} {self.graph.describe(args)}"
        if key not in self._traces:

            def with_constants(*values: Any) -> Any:
                given = iter(values)
                return function(*map_arg(args, lambda _: next(given)))

            with self.graph.faking(self._like):
                # Two nodes may share a value, which the tracer would take for one input.
                values = [x.detach() if isinstance(x, Tensor) else x for x in map(value, nodes)]
                traced = make_fx(with_constants, pre_dispatch=True)(*values).graph
            traced.eliminate_dead_code()
            self._traces[key] = traced
        traced = self._traces[key]
        copies = dict(zip(traced.find_nodes(op="placeholder"), nodes, strict=True))
        for node in traced.nodes:
            if node.op == "call_function":
                own_args, own_kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = self.call(node.target, *own_args, **own_kwargs)
        return map_arg(traced.output_node().args[0], copies.__getitem__)

    def at_top(self, function: Any, *args: Any) -> Any:
        """As `trace`, once for equal arguments. Nodes among them are early, or at the top."""
        args = map_arg(args, self.early_copy)
        if (key := f"{function} {args}") not in self._at_top:
            with self.before(self.top, self._first):
                self._at_top[key] = self.trace(function, *args)
        return self._at_top[key]

    def early_copy(self, node: Node) -> Node:
        """The same value at the top. Nodes that compute the same share one copy."""
        if node.op == "placeholder" or node < self.top:
            return node
        if node not in self._at_top:
            args = map_arg((node.args, node.kwargs), self.early_copy)
            if (key := f"{node.target} {args}") not in self._at_top:
                with node.graph.inserting_before(self.top):
                    copy = self._at_top[key] = node.graph.node_copy(node, self.early_copy)
                copy.meta[REGION] = None
            self._at_top[node] = self._at_top[key]
        found: Node = self._at_top[node]
        return found

    def _is_cheap(self, node: Node) -> bool:
        mode, at_top = self.graph.modes[node], self.graph.modes[self._first]
        if self.graph.is_written(node) or mode.autocast != at_top.autocast:
            return False
        inputs = filter(is_tensor, node.all_input_nodes)
        if mode.has_grad != at_top.has_grad and any(map(needs_gradient, inputs)):
            return False
        if node.op in ("placeholder", "get_attr"):
            return True
        is_layer = calls(node, *_LAYERS) or getattr(node.target, "namespace", "") == "Kernels"
        return is_pure(node) and not is_random(node) and not is_layer

"""Edits a graph for the patterns, and refuses any edit that could change what it computes."""

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_aggregate, map_arg

from torch_kernels._gpu import HOPPER
from torch_kernels._torch_compat import FakeTensor, enable_python_dispatcher, maybe_get_fake_mode
from torch_kernels.ops._core import _support
from torch_kernels.ops.fp8.linear import Precision
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.graph._effects import (
    Mode,
    is_pure,
    is_random,
    may_only_read,
    modes_of,
    storages,
    written_by,
)
from torch_kernels.rewrite.graph._layout import dim_order, same_kind, same_strides
from torch_kernels.rewrite.graph._nodes import (
    RESHAPES,
    aten,
    calls,
    dtype,
    is_tensor,
    needs_gradient,
    ours,
    value,
)

# In the `meta` of a layer that is going to run in blocks of FP8.
IN_FP8 = "is_in_fp8"
# What says where a node came from, for error messages, profiles and exporters.
_PROVENANCE = ("nn_module_stack", "source_fn_stack", "stack_trace", "torch_fn", "custom", IN_FP8)
_REARRANGEMENTS = (aten.transpose, aten.permute, aten.contiguous, *RESHAPES)


class Graph:
    """A pattern adds nodes with `call`, and then either calls `replace` or raises `Declined`.

    Attributes:
        added: The nodes that the patterns have put in.
        outer: For the body of a higher-order operator, the graph that calls it.
        passed: The node of `outer` that each of that body's inputs is.
        precision: What the user has asked the linear layers to be rounded to.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        target: Target,
        mode: Mode,
        outer: "Graph | None" = None,
        passed: dict[Node, Node] | None = None,
        precision: Precision | None = None,
    ) -> None:
        self.precision: Precision | None = outer.precision if outer else precision
        self.module, self.target, self.outer, self.passed = module, target, outer, passed or {}
        self.modes = modes_of(module.graph, mode)
        self.added: set[Node] = set()
        self._writes = {node: found for node in module.graph.nodes if (found := written_by(node))}
        self._values: dict[Hashable, Any] = outer._values if outer else {}
        self._shared: dict[Hashable, Node] = {}
        self._pending: list[Node] = []
        self._subject: Node = next(iter(module.graph.nodes))
        for node in module.graph.nodes:  # For `number`, which has no graph to ask.
            if is_tensor(node) and value(node).dim() == 0:
                node.meta["is_written"] = self.is_written(node)

    def attempt(self, pattern: Callable[["Graph", Node], None], node: Node) -> None:
        """Runs a pattern on a node, and takes back whatever it added without using it."""
        self._subject = node
        try:
            pattern(self, node)
        finally:
            self.discard()

    def discard(self) -> None:
        while self._pending:
            self.module.graph.erase_node(self._pending.pop())

    @property
    def mode(self) -> Mode:
        """That of the node which the pattern was given, and of the nodes that it adds."""
        return self.modes[self._subject]

    def require(self, op_name: str, node: Node) -> None:
        """Declines unless the op's kernels serve the dtype and the device of the node's result."""
        if reason := self.target.why_unserved(op_name, dtype(node), value(node).device):
            raise Declined(reason)

    def why_unserved(self, op_name: str, args: Any) -> str | None:
        """For an op whose kernel minds its sizes, or the dtypes of several of its arguments."""
        if not self.target.minds_sizes:
            return None
        return _support.for_call(op_name, map_arg(tuple(args), value), HOPPER).reason

    def is_written(self, node: Node) -> bool:
        """Whether the node's memory is changed in place, at any time."""
        if self.outer is not None and self.outer.is_written(node):
            return True
        return bool(self._writes) and any(storages(node) & each for each in self._writes.values())

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """A new node. It has no effect until `replace` uses it."""
        result = self.evaluate(op, args, kwargs)
        with self.module.graph.inserting_before(self.module.graph.output_node()):
            node = self.module.graph.call_function(op, args, kwargs)
        node.meta = {key: entry for key, entry in self._subject.meta.items() if key in _PROVENANCE}
        node.meta["val"] = result
        trained = (
            each.meta.get("needs_gradient") or (is_tensor(each) and needs_gradient(each))
            for each in node.all_input_nodes
        )
        is_recorded = self.mode.has_grad and op is not torch.ops.aten.detach.default
        node.meta["needs_gradient"] = is_recorded and any(trained)
        self.modes[node] = self.mode
        self._pending.append(node)
        return node

    def insert(self, place: Node, like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        """As `call` by a pattern that was given `like`, but it goes before `place` at once."""
        self._subject = like
        node = self.call(op, *args, **kwargs)
        place.prepend(self._pending.pop())
        return node

    def call_shared(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """As `call`, but reuses an earlier node. No argument may be written in place."""
        key = op, self.mode, args, *kwargs.items()
        node = self._shared.get(key)
        if node is None or node._erased or node > self._subject:
            node = self._shared[key] = self.call(op, *args, **kwargs)
        return node

    def unpack(self, node: Node) -> list[Node]:
        return [self.call(operator.getitem, node, index) for index in range(len(value(node)))]

    def replace(self, results: dict[Node, Node], absorbed: Iterable[Node] = ()) -> dict[Node, Node]:
        """Gives the users of each key its value instead, computed where the first key is.

        Declines if one of `absorbed` would still have to be computed for another user. Returns
        `results`, with the copies that were needed to keep the strides.
        """
        first, last = min(results), max(results)
        rearranged: dict[Node, Tensor] = {}
        results = {old: self._fitted(old, new, rearranged) for old, new in results.items()}
        inputs = {each for node in self._pending for each in node.all_input_nodes}
        inputs = (inputs | set(results.values())) - set(self._pending)
        unused = self._unused_without(results, inputs)
        if any(node not in unused for node in absorbed):
            raise Declined("one of its intermediate results is also used elsewhere")
        hoisted = self._defined_after(first, inputs, results)
        self._check_order([*self._between(inputs, results), *hoisted], first, last)
        if any(is_tensor(old) and needs_gradient(old) for old in results):
            self._check_unchanged(inputs, first)

        for node in (*hoisted, *self._pending):
            first.prepend(node)
        self.added.update(self._pending)
        self._writes |= {n: written_by(n) for n in self._pending if calls(n, aten.copy_)}
        for old, new in results.items():
            old.replace_all_uses_with(new)
            if new in self._pending and same_strides(value(old), value(new)):
                new.meta["val"] = value(old)  # It knows its aliases, and if it needs a gradient.
        for node, result in rearranged.items():
            node.meta["val"] = result
            if node.target is aten.view.default:
                node.target = aten.reshape.default
        self._pending = []
        for node in sorted(unused, reverse=True):
            self.erase(node)
        return results

    def make_pure(self, node: Node, op: Any) -> None:
        """Puts `op` in the place of its in-place form, if their results have the same layout."""
        written = node.args[0]
        assert isinstance(written, Node)
        self._subject = node
        result = self.evaluate(op, node.args, node.kwargs)
        if same_kind(result, value(node)) and same_strides(result, value(node)):
            node.target = op
            del self._writes[node]
            written.replace_all_uses_with(node, lambda user: user > node)

    def erase(self, node: Node) -> None:
        self._writes.pop(node, None)
        self.module.graph.erase_node(node)

    def evaluate(self, op: Any, args: Any, kwargs: Any = None) -> Any:
        """Runs a call on fake tensors, once for all the layers that repeat it."""
        args, kwargs = map_arg((args, kwargs or {}), lambda each: _checked(value(each)))
        if op is operator.getitem:
            return op(*args)
        key = op, self.mode.autocast, self.describe((args, kwargs))
        # A view's value must share its own input's storage.
        if key not in self._values or getattr(op, "is_view", False):
            with self.faking(self._subject):
                self._values[key] = op(*args, **kwargs)
        return self._values[key]

    @staticmethod
    def describe(args: Any) -> str:
        """All of them that a result's sizes, strides and dtype can depend on."""
        return str(map_aggregate(map_arg(args, value), _describe))

    @contextlib.contextmanager
    def faking(self, like: Node) -> Iterator[None]:
        """For calls on the nodes' values, in the mode of `like`. One that fails declines."""
        fake_mode = maybe_get_fake_mode(_first_tensor(value(like)))
        if fake_mode is None:
            raise Declined("it was not traced with fake tensors")
        try:
            # Without the Python dispatcher, some C++ operators would fix a dynamic size.
            with (
                fake_mode,
                enable_python_dispatcher(),
                self.modes[like].autocasting(),
                torch.no_grad(),
            ):
                yield
        except RuntimeError as error:
            raise Declined(str(error).partition("\n")[0]) from error

    def _fitted(self, old: Node, new: Node, rearranged: dict[Node, Tensor]) -> Node:
        """`new`, with the strides of `old` unless none of its users can tell."""
        if not is_tensor(old):
            return new
        if not same_kind(value(old), value(new)):
            raise Declined("the op's result would have another dtype, shape or placement")
        if (found := self._rearranged(old, value(new))) is not None:
            rearranged.update(found)
            return new
        order = dim_order(value(old))
        new = self.call(aten.contiguous.default, self.call(aten.permute.default, new, order))
        new = self.call(aten.permute.default, new, [order.index(dim) for dim in sorted(order)])
        if not same_strides(value(old), value(new)):
            raise Declined("the op's result would have other strides")
        return new

    def _rearranged(self, node: Node, result: Tensor) -> dict[Node, Tensor] | None:
        """The values of the views after `node` if it had `result`'s strides; None if that shows."""
        if same_strides(value(node), result):
            return {}
        if self.is_written(node):
            return None
        found = {}
        for user in node.users:
            if calls(user, aten.linear, aten.layer_norm, ours.linear, ours.mlp, ours.gated_mlp):
                continue
            if not calls(user, *_REARRANGEMENTS) or user.target is aten.view.dtype:
                return None
            op = aten.reshape.default if user.target is aten.view.default else user.target
            viewed = self.evaluate(op, (result, *user.args[1:]), user.kwargs)
            if self.is_written(user) or (further := self._rearranged(user, viewed)) is None:
                return None
            found.update(further)
            found[user] = value(user) if same_strides(value(user), viewed) else viewed
        return found

    @staticmethod
    def _unused_without(results: Iterable[Node], inputs: set[Node]) -> set[Node]:
        unused = set(results)
        stack = [each for node in unused for each in node.all_input_nodes]
        while stack:
            node = stack.pop()
            is_needed = node in inputs or not unused.issuperset(node.users)
            if node not in unused and not is_needed and is_pure(node):
                unused.add(node)
                stack += node.all_input_nodes
        return unused

    @staticmethod
    def _defined_after(first: Node, inputs: set[Node], results: Iterable[Node]) -> list[Node]:
        """The nodes that must move up, so that `inputs` exist before `first`."""
        late: set[Node] = set()
        stack = list(inputs)
        while stack:
            node = stack.pop()
            if node in late or node < first:
                continue
            if node in results or is_random(node) or not (node.op == "get_attr" or is_pure(node)):
                raise Declined("its parts depend on what lies between them")
            late.add(node)
            stack += node.all_input_nodes
        return sorted(late)

    @staticmethod
    def _between(inputs: set[Node], results: Iterable[Node]) -> set[Node]:
        """The floating-point work that the new nodes take over."""
        found = set(results)
        stack = list(found)
        while stack:
            user = stack.pop()
            # type_as reads no value of its second argument.
            for node in user.all_input_nodes[: 1 if calls(user, aten.type_as) else None]:
                tensor = _first_tensor(value(node))
                is_work = tensor is not None and tensor.is_floating_point() and is_pure(node)
                if is_work and node not in found and node not in inputs:
                    found.add(node)
                    stack.append(node)
        return found

    def _check_unchanged(self, inputs: Iterable[Node], first: Node) -> None:
        """Our ops may save other inputs for the backward pass than PyTorch's do."""
        read = storages(*inputs) if self._writes else set()
        for writer, written in self._writes.items():
            if writer > first and written & read and not may_only_read(writer):
                raise Declined("one of its inputs is changed in place before the backward pass")

    def _check_order(self, moved: Iterable[Node], first: Node, last: Node) -> None:
        """Declines unless each of `moved` gives the same at `first` as it does where it is."""
        for node in moved:
            if node.op != "get_attr" and self.modes[node] != self.mode:
                raise Declined("its parts run on different streams, or under different modes")
            touched = storages(node, *node.all_input_nodes) if self._writes else set()
            for writer, written in self._writes.items():
                if min(node, first) < writer < last and written & touched:
                    raise Declined("one of its tensors is changed in place along the way")


def _first_tensor(result: Any) -> Tensor | None:
    first = result[0] if isinstance(result, (tuple, list)) and result else result
    return first if isinstance(first, Tensor) else None


def _checked(arg: Any) -> Any:
    if isinstance(arg, Tensor):
        is_plain = type(arg) in (FakeTensor, Tensor, torch.nn.Parameter)
        if not (is_plain or hasattr(arg, "placements")) or arg.layout != torch.strided:
            raise Declined(f"it takes a {type(arg).__name__}, which may be quantised or sparse")
        if has_free_unbacked_symbols(arg):
            raise Declined("its sizes depend on data")
    return arg


def _describe(arg: Any) -> Any:
    if not isinstance(arg, Tensor):
        return arg
    return str((arg.dtype, arg.device, arg.shape, arg.stride(), getattr(arg, "_spec", None)))

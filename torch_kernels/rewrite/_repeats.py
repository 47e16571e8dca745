"""Splits a deep graph where its blocks start, so that equal ones are compiled once."""

import bisect
import collections
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_arg
from torch.fx.passes.split_module import split_module

from torch_kernels._torch_compat import (
    FakeTensor,
    detect_fake_mode,
    enable_python_dispatcher,
    enter_autocast,
    to_fake_tensor,
    tree_leaves,
    tree_map_only,
)
from torch_kernels.rewrite._buckets import Compiler
from torch_kernels.rewrite.graph._effects import Mode, modes_of
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import value
from torch_kernels.rewrite.graph._regions import CHECKPOINTS

# Each block's call costs the host some time, which shows in a shallow model's small batches.
_LEAST_BLOCKS = 14
# Of the rarest call that repeats, how many a block may have.
_MOST_ANCHORS = 8


def compile_by_block(
    module: fx.GraphModule, inputs: list[Any], compiler: Compiler
) -> Callable[..., Any] | None:
    """None if the graph repeats no block often enough."""
    nodes = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    if not (cuts := _cuts(nodes)):
        return None
    # The split enters autocast again in each part, but could not restore any other state.
    modes = modes_of(module.graph, start := Mode.current())
    at_cuts = (modes[nodes[cut]] for cut in cuts if cut < len(nodes))
    if any(mode._replace(autocast=start.autocast) != start for mode in at_cuts):
        return None
    for node in module.graph.nodes:  # By these, the split finds the sizes that each part needs.
        if value(node) is not None:
            node.meta["example_value"] = value(node)
    parts = {node: bisect.bisect(cuts, index) for index, node in enumerate(nodes)}
    outer = split_module(module, module, parts.__getitem__, keep_original_order=True)
    _Compiling(outer, compiler, detect_fake_mode(inputs)).compile(inputs)
    forward: Callable[..., Any] = outer.forward
    return forward


def _starts_well(node: Node) -> bool:
    """Inductor fuses nothing with it."""
    is_checkpoint = getattr(node.target, "__name__", "") in CHECKPOINTS
    return is_checkpoint or getattr(node.target, "namespace", None) == "Kernels"


def _step_of(node: Node) -> Hashable:
    """All of a node but where its inputs come from."""
    if node.op != "get_attr":
        return node.target, repr(map_arg((node.args, node.kwargs), lambda _: None))
    body = operator.attrgetter(str(node.target))(node.graph.owning_module)
    is_plain = isinstance(body, fx.GraphModule) and "_checkpoint_context_fn" not in body.meta
    return _form_of(body) if is_plain else id(body)


def _form_of(module: fx.GraphModule) -> Hashable:
    """Equal for graphs that differ only in their names."""
    numbers = {node: index for index, node in enumerate(module.graph.nodes)}
    return tuple(
        (_step_of(node), tuple(numbers[x] for x in _reads(node)))
        for node in numbers
        if node.op != "placeholder"
    ), len(numbers)


def _reads(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def _cuts(nodes: Sequence[Node]) -> list[int]:
    """Where the blocks of the longest repetition start, and the last ends."""
    kinds = collections.Counter(node.target for node in nodes if _starts_well(node))
    is_unsized = any(node.meta.get("unbacked_bindings") for node in nodes)
    if is_unsized or max(kinds.values(), default=0) < _LEAST_BLOCKS:
        return []
    steps, places = list(map(_step_of, nodes)), collections.defaultdict(list)
    for index in filter(lambda i: _starts_well(nodes[i]), range(len(nodes))):
        places[steps[index]].append(index)
    anchors = min((x for x in places.values() if len(x) >= _LEAST_BLOCKS), key=len, default=[])
    middle, (count, start, period) = anchors[len(anchors) // 2 :], (0, 0, 1)
    for length in (each - middle[0] for each in middle[1 : _MOST_ANCHORS + 1]):
        first = last = middle[0]
        while first > 0 and steps[first - 1] == steps[first - 1 + length]:
            first -= 1
        while last + length < len(steps) and steps[last] == steps[last + length]:
            last += 1
        if (last - first) // length + 1 > count:
            count, start, period = (last - first) // length + 1, first, length
    if count < _LEAST_BLOCKS:
        return []

    def cost(cut: int) -> tuple[bool, int]:
        crossing = _results(nodes[cut + period : cut + 2 * period])
        return not all(map(_may_cross, crossing)), len(crossing)

    choices = [i for i in range(start, start + period) if _starts_well(nodes[i])]
    cuts = list(range(min(choices, key=cost), start + count * period + 1, period))
    parts = (nodes[x:y] for x, y in itertools.pairwise([0, *cuts]))
    return cuts if all(_may_cross(x) for part in parts for x in _results(part)) else []


def _results(nodes: Sequence[Node]) -> list[Node]:
    """The split leaves attributes where they are, and enters autocast again in each part."""
    inside = set(nodes)
    return [
        node
        for node in nodes
        if not inside.issuperset(node.users)
        and node.op != "get_attr"
        and node.target is not enter_autocast
    ]


def _may_cross(node: Node) -> bool:
    return type(value(node)) in (FakeTensor, torch.SymInt)


class _Compiling(fx.Interpreter):
    """Runs on fake tensors, and puts each part's compiled form in its place."""

    def __init__(self, outer: fx.GraphModule, compiler: Compiler, fake_mode: Any) -> None:
        super().__init__(outer)
        self._outer, self._compiler, self._fake_mode = outer, compiler, fake_mode
        self._done: dict[Hashable, tuple[Callable[..., Any], Any]] = {}

    def compile(self, inputs: list[Any]) -> None:
        is_real = (isinstance(x, Tensor) and not isinstance(x, FakeTensor) for x in inputs)
        pairs = zip(inputs, is_real, strict=True)
        self.run(*(to_fake_tensor(x, self._fake_mode) if real else x for x, real in pairs))

    def call_module(self, target: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        part: Any = self.fetch_attr(target)
        trained = tuple(getattr(each, "requires_grad", None) for each in args)
        key = _form_of(part), Graph.describe(args), trained, _aliases(args)
        compiled, earlier = self._done.get(key, (None, None))
        with self._fake_mode, enable_python_dispatcher():
            results = part(*args) if earlier is None else tree_map_only(Tensor, _like, earlier)
        if compiled is None:
            compiled = self._compile(part, list(args))
            aliases = _aliases([*args, *tree_leaves(results)])[len(args) :]
            are_new = aliases == tuple(range(len(args), len(args) + len(aliases)))
            # Running a part takes far longer than describing its results again.
            self._done[key] = compiled, results if are_new and _are_whole(results) else None
        delattr(self._outer, target)
        vars(self._outer)[target] = compiled
        return results

    def _compile(self, part: fx.GraphModule, args: list[Any]) -> Callable[..., Any]:
        output = part.graph.output_node()
        if isinstance(output.args[0], (tuple, list)):
            return self._compiler(part, args)
        output.args = (() if output.args[0] is None else output.args,)  # AOTAutograd needs a tuple.
        part.recompile()
        compiled = self._compiler(part, args)
        return lambda *given: next(iter(compiled(*given)), None)


def _aliases(values: Sequence[Any]) -> tuple[int, ...]:
    """For each, the position of the first that has its memory."""
    firsts: dict[Hashable, int] = {}
    keys = (x.untyped_storage()._cdata if isinstance(x, Tensor) else object() for x in values)
    return tuple(firsts.setdefault(key, index) for index, key in enumerate(keys))


def _are_whole(results: Any) -> bool:
    return all(x._base is None for x in tree_leaves(results) if isinstance(x, Tensor))


def _like(result: Tensor) -> Tensor:
    """Another tensor that a call of the same part might give."""
    new = result.new_empty_strided(result.shape, result.stride())
    return new.copy_(result) if result.requires_grad else new

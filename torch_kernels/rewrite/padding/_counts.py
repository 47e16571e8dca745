"""Sizes that depend on a call's data: the host counts them, and passes them to the graph.

Each is a dynamic size like any other, traced at the most that it can be. So Inductor bounds its
indices, and records a CUDA graph for each value. Dynamo knows no source for it, so we check the
guards on it ourselves, and take more rows where one fails.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils.weak import WeakIdKeyDictionary

from torch_kernels._torch_compat import ConstantSource, check_size
from torch_kernels.ops._core._operands import typical
from torch_kernels.rewrite._buckets import Compiler
from torch_kernels.rewrite.graph._nodes import shape, value
from torch_kernels.rewrite.padding._builder import Builder
from torch_kernels.rewrite.padding._stream import Stream
from torch_kernels.rewrite.padding._tensors import choose_rows

# Few distinct sizes keep the allocator and the libraries' caches small.
_GRAIN = 16
# With CUDA graphs: sizes per doubling, and how far below the most they reach.
_STEPS_PER_OCTAVE, _OCTAVES = 4, 4

# By a call's wanted tokens, what its layers have counted. So only the first of them waits.
_of_stacks = WeakIdKeyDictionary()


@dataclass
class PaddingSeen:
    """Over the calls that have counted their tokens."""

    tokens: int = 0
    padded: int = 0
    flops_saved: int = 0


class _Count(NamedTuple):
    flags: Node
    symbol: Any
    most: Any
    least_to_count: float  # A smaller batch takes the most, and spares the host its wait.
    flops: int | None  # For each token; None if the count is not of a call's real tokens.


class Counts:
    """`is_coarse` rounds them up to a few values, each of which gets a CUDA graph."""

    def __init__(self, seen: PaddingSeen, *, is_coarse: bool) -> None:
        self._seen, self.is_coarse = seen, is_coarse
        self._counts: list[_Count] = []
        self._guards: list[Any] = []
        self._shape_env: Any = None

    def choose_rows(self, builder: Builder, needed: Node, least: float, flops: int | None) -> Any:
        trains = any(mode.has_grad for mode in builder.graph.modes.values())
        return builder.at_top(choose_rows, needed, self.add(builder, needed, least, flops), trains)

    def add(
        self, builder: Builder, flags: Node, least: float = 0, flops: int | None = None
    ) -> Node:
        """A new last input, from the number of the true `flags` up to that of all."""
        most, name = math.prod(shape(flags)), f"count_{len(self._counts)}"
        env = self._shape_env = value(flags).fake_mode.shape_env
        source = ConstantSource(name)
        symbol = env.create_symbol(typical(most), source, DimDynamic.DYNAMIC)
        count = env.create_symintnode(symbol, hint=typical(most), source=source)
        if isinstance(most, int):
            check_size(count <= most)
        self._counts.append(_Count(flags, symbol, sympy.sympify(most), least, flops))
        with flags.graph.inserting_after(flags.graph.find_nodes(op="placeholder")[-1]):
            node = flags.graph.placeholder(name)
        node.meta["example_value"] = count
        node._dynamo_source = source
        return node

    @contextlib.contextmanager
    def taking_guards(self) -> Iterator[None]:
        """Leaves Dynamo the guards that the block adds as they are at the most."""
        try:
            yield
        finally:
            most = {each.symbol: each.most for each in self._counts}
            for index, guard in enumerate(self._shape_env.guards if most else ()):
                if guard.expr.free_symbols & most.keys():
                    self._guards.append(guard.expr)
                    self._shape_env.guards[index] = guard._replace(expr=guard.expr.xreplace(most))

    def counter(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        compiler: Compiler,
        stream: Stream | None,
    ) -> Callable[..., list[int]]:
        """Maps the graph's other inputs to the counts. It must be made before the graph changes."""
        inputs = module.graph.find_nodes(op="placeholder")[: len(example_inputs)]
        summing, used = _summing(module, inputs, [each.flags for each in self._counts])
        # On a GPU, the host's time for a mask's twenty small ops would show.
        is_on_gpu = value(self._counts[0].flags).is_cuda
        with torch.no_grad():
            add_up = compiler(summing, [example_inputs[i] for i in used]) if is_on_gpu else summing
        symbols = {
            i: value(x).node.expr
            for i, x in enumerate(inputs)
            if isinstance(value(x), torch.SymInt)
        }
        seen, is_coarse, code = self._seen, self.is_coarse, summing.code
        # Not the nodes, which would keep the traced graph alive.
        counts, guards = [each._replace(flags=None) for each in self._counts], self._guards  # type: ignore[arg-type]

        @functools.lru_cache(maxsize=1024)
        def limits(sizes: tuple[int, ...]) -> list[int]:
            known = dict(zip(symbols.values(), map(sympy.Integer, sizes), strict=True))
            return [int(each.most.xreplace(known)) for each in counts]

        def are_allowed(*sizes: int) -> bool:
            names = *symbols.values(), *(each.symbol for each in counts)
            known = dict(zip(names, map(sympy.Integer, sizes), strict=True))
            return all(guard.xreplace(known) is sympy.true for guard in guards)

        @functools.lru_cache(maxsize=4096)
        def allowed(sizes: tuple[int, ...], wanted: tuple[int, ...]) -> tuple[int, ...]:
            """Inductor may have fused for many rows. Each count doubles until it has enough."""
            if are_allowed(*sizes, *wanted):
                return wanted
            chosen = list(limits(sizes))
            for index, most in enumerate(limits(sizes)):
                chosen[index] = wanted[index]
                while chosen[index] < most and not are_allowed(*sizes, *chosen):
                    chosen[index] = _rounded(min(2 * chosen[index], most), most, is_coarse)
            return tuple(chosen)

        def find(args: Sequence[Any]) -> list[int]:
            given = [args[index] for index in used]
            known: dict[Any, list[int]]
            known = {} if stream is None else _of_stacks.setdefault(args[stream.wanted], {})
            key = code, *(x.data_ptr() for x in given if isinstance(x, torch.Tensor))
            if key not in known:
                known[key] = add_up(*given)[0].tolist()
            return known[key]

        def count(*args: Any) -> list[int]:
            sizes = tuple(args[index] for index in symbols)
            most = limits(sizes)
            if all(limit < each.least_to_count for limit, each in zip(most, counts, strict=True)):
                return most
            if is_on_gpu and torch.cuda.is_current_stream_capturing():
                return most
            found = find(args)
            wanted = (_rounded(*pair, is_coarse) for pair in zip(found, most, strict=True))
            chosen = list(allowed(sizes, tuple(wanted)))
            for each, limit, exact, rows in zip(counts, most, found, chosen, strict=True):
                if each.flops is not None:
                    seen.tokens += limit
                    seen.padded += limit - exact
                    seen.flops_saved += (limit - rows) * each.flops
            return chosen

        return count


def _rounded(count: int, most: int, is_coarse: bool) -> int:
    if is_coarse:
        octaves = min(math.log2(most / max(count, 1)), _OCTAVES)
        steps = math.floor(octaves * _STEPS_PER_OCTAVE)
        count = max(count, math.ceil(most * 2 ** (-steps / _STEPS_PER_OCTAVE)))
    return min(math.ceil(max(count, 1) / _GRAIN) * _GRAIN, most)


def _summing(
    module: fx.GraphModule, inputs: list[Node], flags: list[Node]
) -> tuple[fx.GraphModule, list[int]]:
    """A graph that gives the sums of `flags` as one tensor, and the positions of its inputs."""
    wanted = {*flags, *(x for x in inputs if isinstance(value(x), torch.SymInt))}
    for node in reversed(module.graph.nodes):
        if node in wanted:
            wanted.update(node.all_input_nodes)
    graph = fx.Graph()
    copies: dict[Node, Node] = {}
    for node in filter(wanted.__contains__, module.graph.nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    sums = [graph.call_function(torch.sum, (copies[node],)) for node in flags]
    graph.output((graph.call_function(torch.stack, (sums,)),))
    return fx.GraphModule(module, graph), [i for i, node in enumerate(inputs) if node in wanted]

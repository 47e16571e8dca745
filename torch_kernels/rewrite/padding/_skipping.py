"""The stage after the patterns: it takes the padding out of a graph, where that pays."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Protocol

from torch import fx
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_true

from torch_kernels.ops._core._operands import typical
from torch_kernels.rewrite._finding import Declined, Finding
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.graph._effects import Mode, is_pure
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import calls, op_of, operands, shape
from torch_kernels.rewrite.graph._regions import close, opened
from torch_kernels.rewrite.padding import _tensors
from torch_kernels.rewrite.padding._builder import Builder
from torch_kernels.rewrite.padding._counts import Counts
from torch_kernels.rewrite.padding._documents import attend_apart, documents_of
from torch_kernels.rewrite.padding._experts import experts, fold_experts, unfold_experts
from torch_kernels.rewrite.padding._packing import Packing
from torch_kernels.rewrite.padding._readers import Readers, masked_keys
from torch_kernels.rewrite.padding._stream import Stream
from torch_kernels.rewrite.padding._tokens import ATTENTIONS, Tokens
from torch_kernels.rewrite.padding._worth import least_tokens

PADDING, DOCUMENTS = "padding", "documents"
RETURNS_PADDING = "the call returns values at padded positions; see optimize(skip_padding=True)"
TOO_SMALL = "the call is too small to repay counting its tokens"

# Of the products. Keys and values alone, which any mask lets us pack, do not repay their copies.
_LEAST_SHARE = 0.6
# Of the products, for those after the last attention to get rows of their own.
_LEAST_TAIL = 0.05
# The mask of shorter rows costs less than the host's wait for their number.
_LEAST_PACKED_LENGTH = 1024


class Counting(Protocol):
    """Gives a graph the number of its rows. `is_coarse` says that launches cost the host little."""

    is_coarse: bool

    def choose_rows(self, builder: Builder, needed: Node, least: float, flops: int | None) -> Any:
        """The last three of `Rows`. Only from `least` tokens on does counting them pay."""


class Options(NamedTuple):
    """
    Attributes:
        unseen: The positions of the outputs whose padding may become zeros.
        always: Whether they must, also where that saves no time.
        stream: For a layer of a stack, whose output is then `unseen`.
    """

    unseen: Collection[int] = ()
    always: bool = False
    stream: Stream | None = None


def check_skip_padding(caller: str, value: object, *, is_rewritten: bool = True) -> None:
    if value is not None and not isinstance(value, bool):
        raise TypeError(f"{caller}: skip_padding is {value!r}, but must be a bool or None")
    if value and not is_rewritten:
        raise ValueError(f"{caller}: skip_padding=True needs optimize=True")


def skip_padding(
    module: fx.GraphModule, target: Target, counts: Counting, options: Options
) -> list[Finding]:
    """In place. The graph has changed if any finding has no reason."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    if not any(
        calls(x, *ATTENTIONS) and operands(x)[3] is not None for g in graphs for x in g.nodes
    ):
        return []
    copy = opened(module)
    bodies = fold_experts(copy.graph)
    inputs = copy.graph.find_nodes(op="placeholder")
    late = [] if options.stream is None else [inputs[options.stream.input]]
    builder = Builder(Graph(copy, target, Mode.current()), late)
    try:
        stage = _Stage(builder, counts, options)
        findings = [*stage.split_documents(), *stage.pack()]
    except Declined as refusal:
        return [Finding(PADDING, "", "", refusal.reason)]
    if any(each.reason is None for each in findings):
        for node in reversed(copy.graph.nodes):
            if not node.users and (
                node.op == "get_attr" or node.target is experts or is_pure(node)
            ):
                copy.graph.erase_node(node)
        unfold_experts(builder, bodies)
        close(copy, module)
    return findings


class _Stage:
    def __init__(self, builder: Builder, counts: Counting, options: Options) -> None:
        self._builder, self._counts, self._options = builder, counts, options
        self._always, self._minds_sizes = options.always, builder.graph.target.minds_sizes
        self._nodes = list(builder.graph.module.graph.nodes)
        self._inputs = builder.graph.module.graph.find_nodes(op="placeholder")

    def split_documents(self) -> Iterator[Finding]:
        if not isinstance(self._counts, Counts):
            return
        builder, offsets = self._builder, {}
        for node in list(self._nodes):
            if (found := documents_of(builder, node)) is None:
                continue
            self._nodes.remove(node)  # Its mask hides no padding.
            length = shape(found.numbers)[1]
            if self._minds_sizes and typical(length) < _LEAST_PACKED_LENGTH:
                continue
            starts = builder.at_top(_tensors.document_starts, found.numbers)
            if starts not in offsets:
                count = self._counts.add(builder, starts)
                offsets[starts] = builder.at_top(_tensors.document_offsets, starts, count)
            attend_apart(builder, node, found.call, starts, offsets[starts])
            yield Finding(DOCUMENTS, "", "offsets in the place of a mask", None)

    def pack(self) -> Iterator[Finding]:
        """From the last attention on: a decoder's may be all that reads an encoder's tokens."""
        done: set[Node] = set()
        stream = self._options.stream
        given, wanted = (None, None) if stream is None else (self._inputs[i] for i in stream)
        for node in reversed(self._nodes):
            if node in done or (keys := masked_keys(self._builder, node)) is None:
                continue
            tokens = Tokens(self._builder, keys)
            readers = Readers(self._builder, tokens, self._options.unseen, wanted)
            done.update(readers.attentions)
            packing = Packing(self._builder, tokens, readers)
            if given is not None and not packing.reads_only_needed(given):
                yield Finding(PADDING, "", "", _why_not(packing.obstacle))
                continue
            work, all_work = packing.work()
            flops, all_flops = work.flops_per_token, all_work.flops_per_token
            if flops == 0 or (flops < _LEAST_SHARE * all_flops and not self._always):
                if all_flops > 0:
                    yield Finding(PADDING, "", "", _why_not(packing.obstacle))
                continue
            least = least_tokens(
                self._builder.graph.target,
                operands(node)[2],
                work,
                packs_attention=packing.packs_attention,
                has_cuda_graphs=self._counts.is_coarse,
            )
            if not self._always and _is_below(math.prod(tokens.extents), least):
                yield Finding(PADDING, "", "", TOO_SMALL)
                continue
            rows = self._rows_of(packing, least, flops)
            # A second count would multiply the CUDA graphs.
            if not self._counts.is_coarse and (tail := packing.split_off_tail(_LEAST_TAIL * flops)):
                tail.apply(self._rows_of(tail, least, None))
            packing.apply(rows)
            yield Finding(PADDING, "", f"{flops / all_flops:.0%} of the products", None)

    def _rows_of(self, packing: Packing, least: float, flops: int | None) -> _tensors.Rows:
        needed = packing.needed()
        return _tensors.Rows(needed, *self._counts.choose_rows(self._builder, needed, least, flops))


def _is_below(tokens: Any, least: float) -> bool:
    """If so, with a guard: a small first batch must not decide for the large ones."""
    return typical(tokens) < least and (
        math.isinf(least) or guard_or_true(tokens < math.ceil(least))
    )


def _why_not(obstacle: Node | None) -> str:
    if obstacle is None:
        return "its tensors are changed in place"
    if obstacle.op == "output":
        return RETURNS_PADDING
    return f"{getattr(op_of(obstacle), '__name__', obstacle.target)} may read padded positions"

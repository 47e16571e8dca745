"""The stage after the patterns: it takes the padding out of a graph, where that pays."""

import math
from collections.abc import Collection, Iterator

from torch import fx
from torch.fx import Node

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
from torch_kernels.rewrite.padding._packing import Packing
from torch_kernels.rewrite.padding._readers import Readers, masked_keys
from torch_kernels.rewrite.padding._tokens import ATTENTIONS, Tokens
from torch_kernels.rewrite.padding._worth import least_tokens

PADDING, DOCUMENTS = "padding", "documents"
RETURNS_PADDING = "the call returns values at padded positions; see optimize(skip_padding=True)"

# Of the products. Keys and values alone, which any mask lets us pack, do not repay their copies.
_LEAST_SHARE = 0.6
# The mask of shorter rows costs less than the host's wait for their number.
_LEAST_PACKED_LENGTH = 1024


def skip_padding(
    module: fx.GraphModule, target: Target, counts: Counts, unseen: Collection[int], *, always: bool
) -> list[Finding]:
    """In place. If any finding has no reason, the graph then takes the `counts` as its last inputs.

    `unseen` are the positions of the outputs whose padding may become zeros.
    """
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    if not any(
        calls(x, *ATTENTIONS) and operands(x)[3] is not None for g in graphs for x in g.nodes
    ):
        return []
    copy = opened(module)
    try:
        stage = _Stage(Builder(Graph(copy, target, Mode.current())), counts, unseen, always)
        findings = [*stage.split_documents(), *stage.pack()]
    except Declined as refusal:
        return [Finding(PADDING, "", "", refusal.reason)]
    if any(each.reason is None for each in findings):
        for node in reversed(copy.graph.nodes):
            if not node.users and (node.op == "get_attr" or is_pure(node)):
                copy.graph.erase_node(node)
        close(copy, module)
    return findings


class _Stage:
    def __init__(
        self, builder: Builder, counts: Counts, unseen: Collection[int], always: bool
    ) -> None:
        self._builder, self._counts, self._unseen = builder, counts, unseen
        self._always, self._minds_sizes = always, builder.graph.target.minds_sizes
        self._nodes = list(builder.graph.module.graph.nodes)

    def split_documents(self) -> Iterator[Finding]:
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
        for node in reversed(self._nodes):
            if node in done or (keys := masked_keys(self._builder, node)) is None:
                continue
            tokens = Tokens(self._builder, keys)
            readers = Readers(self._builder, tokens, self._unseen)
            done.update(readers.attentions)
            packing = Packing(self._builder, tokens, readers)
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
            if typical(math.prod(tokens.extents)) < least and not self._always:
                yield Finding(PADDING, "", "", "the call is too small to repay counting its tokens")
                continue
            needed = packing.needed()
            count = self._counts.add(self._builder, needed, least, flops)
            packing.apply(
                _tensors.Rows(needed, *self._builder.at_top(_tensors.choose_rows, needed, count))
            )
            yield Finding(PADDING, "", f"{flops / all_flops:.0%} of the products", None)


def _why_not(obstacle: Node | None) -> str:
    if obstacle is None:
        return "its tensors are changed in place"
    if obstacle.op == "output":
        return RETURNS_PADDING
    return f"{getattr(op_of(obstacle), '__name__', obstacle.target)} may read padded positions"

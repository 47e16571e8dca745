"""What the order of a pre-dispatch graph's nodes means: writes in place, and changes of mode."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.nn.attention import SDPBackend

from torch_kernels._torch_compat import (
    HigherOrderOperator,
    OpOverload,
    current_sdpa_backends,
    enter_autocast,
    exit_autocast,
    log_api_usage_once,
    set_grad_enabled,
    set_sdpa_backends,
    tree_leaves,
)
from torch_kernels.rewrite.graph._nodes import arguments, calls, is_literal, ours, value

_AUTOCAST_DEVICES = ("cpu", "cuda")
# Dynamo uses the GPU's capability at once, and yet leaves the call in the graph.
_PURE = (getattr, operator.getitem, torch.tensor, torch.cuda.get_device_capability)
_HARMLESS = (*_PURE, log_api_usage_once)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)


class Mode(NamedTuple):
    """What a node runs under. Nodes are fused only with others of the same mode.

    Attributes:
        has_grad: Grad mode.
        autocast: Per device type, the dtype that autocast lowers to, or None.
        sdpa_backends: Those that `sdpa_kernel` has left enabled.
        since: The last node that changed the stream or some other state, or that waited.
    """

    has_grad: bool
    autocast: tuple[torch.dtype | None, ...]
    sdpa_backends: frozenset[SDPBackend]
    since: Node | None = None

    @staticmethod
    def current() -> "Mode":
        autocast = tuple(
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            for device in _AUTOCAST_DEVICES
        )
        return Mode(torch.is_grad_enabled(), autocast, frozenset(current_sdpa_backends()))

    def with_autocast(
        self, device: str, dtype: torch.dtype | None = None, enabled: bool = True, *_: Any
    ) -> "Mode":
        if device not in _AUTOCAST_DEVICES:
            return self
        index, autocast = _AUTOCAST_DEVICES.index(device), list(self.autocast)
        dtype = dtype or autocast[index] or torch.get_autocast_dtype(device)
        autocast[index] = dtype if enabled else None
        return self._replace(autocast=tuple(autocast))

    @contextlib.contextmanager
    def autocasting(self) -> Iterator[None]:
        # torch.autocast would turn itself off for a device that this machine lacks.
        before = [
            (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in _AUTOCAST_DEVICES
        ]
        try:
            for device, dtype in zip(_AUTOCAST_DEVICES, self.autocast, strict=True):
                torch.set_autocast_enabled(device, dtype is not None)
                torch.set_autocast_dtype(device, dtype or torch.get_autocast_dtype(device))
            yield
        finally:
            for device, (enabled, dtype) in zip(_AUTOCAST_DEVICES, before, strict=True):
                torch.set_autocast_enabled(device, enabled)
                torch.set_autocast_dtype(device, dtype)


def modes_of(graph: fx.Graph, mode: Mode) -> dict[Node, Mode]:
    """The mode of each node, given that of the graph's start."""
    modes: dict[Node, Mode] = {}
    stream = None
    for node in graph.nodes:
        if node.op.startswith("call_") and stream_of(node) != stream:
            mode, stream = mode._replace(since=node), stream_of(node)
        modes[node] = mode
        if node.target is set_grad_enabled:
            mode = mode._replace(has_grad=bool(node.args[0]))
        elif node.target is enter_autocast:
            mode = mode.with_autocast(*node.args)
        elif node.target is exit_autocast:
            mode = mode._replace(autocast=modes[node.args[0]].autocast)
        elif node.target is set_sdpa_backends:
            backends = (getattr(SDPBackend, each.args[0]) for each in node.all_input_nodes)
            mode = mode._replace(sdpa_backends=frozenset(backends))
        elif _changes_other_state(node):
            mode = mode._replace(since=node)
    return modes


def stream_of(node: Node) -> int | None:
    """Dynamo's number for the stream of the block that a node is in. The block leaves no node."""
    index: int | None = (node.meta.get("custom") or {}).get("stream")
    return index


def _changes_other_state(node: Node) -> bool:
    if node.op not in ("call_function", "call_method") or node.target in _HARMLESS:
        return False
    if isinstance(node.target, OpOverload) and node.target.namespace == "aten":
        return False
    if getattr(node.target, "__module__", None) == "torch.nn.attention":  # SDPA's backends
        return False
    seen = tree_leaves([value(each) for each in (node, *node.all_input_nodes)])
    return not any(isinstance(each, (Tensor, *_SYMBOLS)) for each in seen)


def storages(*nodes: Node) -> set[int]:
    """Fake tensors share storage as the real ones will."""
    return {
        each.untyped_storage()._cdata
        for each in tree_leaves([value(node) for node in nodes])
        if isinstance(each, Tensor) and each.layout == torch.strided
    }


def bodies_of(node: Node) -> list[fx.GraphModule]:
    """The subgraphs that a higher-order operator runs."""
    owner = node.graph.owning_module
    found = [
        operator.attrgetter(str(each.target))(owner)
        for each in node.all_input_nodes
        if each.op == "get_attr"
    ]
    return [body for body in found if isinstance(body, fx.GraphModule)]


def written_by(node: Node) -> set[int]:
    """The storages that a node may write. Code that we cannot see may write all that it gets."""
    if not node.op.startswith("call_") or node.target in _HARMLESS or is_literal(node):
        return set()
    if isinstance(node.target, OpOverload):
        given = arguments(node)
        # The schemas of PyTorch's batch norms hide that they write their statistics.
        updates = node.target.namespace != "Kernels" and given.get("training", True)
        written = [
            given[each.name]
            for each in node.target._schema.arguments
            if (each.alias_info and each.alias_info.is_write)
            or (updates and each.name.startswith("running_"))
        ]
        return storages(*(each for each in tree_leaves(written) if isinstance(each, Node)))
    if isinstance(value(node), (*_SYMBOLS, int)):
        return set()
    bodies = bodies_of(node) if isinstance(node.target, HigherOrderOperator) else []
    if bodies and not any(map(_writes_an_input, bodies)):
        return set()
    return storages(*node.all_input_nodes)


def _writes_an_input(body: fx.GraphModule) -> bool:
    given = storages(*body.graph.find_nodes(op="placeholder"))
    return any(written_by(node) & given for node in body.graph.nodes)


def is_pure(node: Node) -> bool:
    """Whether a node may be moved, or erased once it is unused."""
    if not node.op.startswith("call_") or written_by(node) or node.meta.get("unbacked_bindings"):
        return False
    if isinstance(node.target, OpOverload):
        return value(node) is not None and node.target.namespace in ("aten", "Kernels")
    return node.target in _PURE or isinstance(value(node), (*_SYMBOLS, int))


def is_random(node: Node) -> bool:
    if calls(node, ours.attention):
        return bool(arguments(node)["dropout_p"] != 0)
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def may_only_read(node: Node) -> bool:
    """Whether `written_by` only has to assume that the node writes."""
    return not isinstance(node.target, OpOverload) and node.target is not operator.setitem

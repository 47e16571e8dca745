"""The functions that run a traced decoder: on a prompt, and a step at a time."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from torch_kernels.decode._fusion import Fusion
from torch_kernels.decode._padding import repays_packing, without_padding
from torch_kernels.decode._trace import Inputs, Site, Trace, attend
from torch_kernels.ops.fp8.linear import Precision
from torch_kernels.ops.gemv.quantized import MOST_UNPACKED_ROWS
from torch_kernels.rewrite._finding import Declined, Finding
from torch_kernels.rewrite._pass import findings_of, rewrite
from torch_kernels.rewrite._target import HALVES, Target
from torch_kernels.rewrite.graph._effects import is_pure
from torch_kernels.rewrite.graph._nodes import aten, calls, dtype, is_tensor, ours, value

# Past these, `linear` is faster, although the norms then run apart.
_MOST_FUSED_ROWS_ON_HOPPER, _MOST_FUSED_ROWS = 8, 16
_MOST_QUANTIZED_ROWS = 64

# Takes a cache, the weights and the `Inputs`, and returns the last logits.
Function = Callable[..., Tensor]


class Program:
    """`precision` is for long prompts alone: short ones and steps are bound by memory."""

    def __init__(
        self,
        trace: Trace,
        sites: Sequence[Site],
        device: torch.device,
        precision: Precision | None = None,
        skips_padding: bool = True,
    ) -> None:
        self.sites, self.device, self.holds_at = sites, device, trace.holds_at
        self.module = self._for_long_prompts = trace.module
        self._of_precision: list[Finding] = []
        if precision is not None and _has_fp8(device):
            self._for_long_prompts = copy.deepcopy(trace.module)
            found = rewrite(self._for_long_prompts, Target.DECODE, precision)
            self._of_precision = [each for each in found if each.pattern in ("scaled_gemm", "fp8")]
        self._left = [each for each in rewrite(trace.module, Target.DECODE) if each.reason]
        _require_served(trace.module.graph, sites, device)
        attentions = trace.module.graph.find_nodes(op="call_function", target=attend)
        is_plain = all(node.args[3] is None for node in attentions)
        self._may_pack = skips_padding and is_plain and not any(site.is_cross for site in sites)
        self._packed: dict[fx.GraphModule, fx.GraphModule | None] = {}
        self._prompts: dict[fx.GraphModule, fx.GraphModule] = {}
        self._steps: dict[tuple[bool, bool], fx.GraphModule] = {}

    def run_prompt(
        self, cache: Any, weights: Sequence[Tensor], inputs: Inputs, starts: Tensor | None
    ) -> Tensor:
        """`starts` is where each sequence's padding ends, counted from the first of the tokens."""
        tokens = inputs.tokens
        module = self._for_long_prompts if tokens.numel() > MOST_UNPACKED_ROWS else self.module
        if starts is not None and self._may_pack and repays_packing(module, tokens, starts):
            if module not in self._packed:
                self._packed[module] = without_padding(module)
            if (packed := self._packed[module]) is not None:
                slots = torch.arange(tokens.shape[1], device=tokens.device)
                return self._prompt(packed)(
                    cache, *weights, *inputs, slots >= starts.view(-1, 1, 1, 1)
                )
        return self._prompt(module)(cache, *weights, *inputs)

    def _prompt(self, module: fx.GraphModule) -> Function:
        if module not in self._prompts:
            graph, cache = _with_cache(module.graph)
            for node in graph.find_nodes(op="call_function", target=attend):
                q, k, v, bias, site = node.args
                args = cache, site, q, k, v, unless_zeros(bias)
                _replace_by_method(node, "attend_prompt", args)
            self._prompts[module] = finished(module, graph)
        return self._prompts[module].forward

    def step(self, batch: int) -> Function:
        return self._step(batch).forward

    def findings(self, batch: int) -> list[Finding]:
        graph = self._step(batch).graph
        attention = [Finding("decode_attention", "", "", None)] * len(self.sites)
        return [*findings_of(graph.nodes), *attention, *self._of_precision, *self._left]

    @functools.cached_property
    def is_capturable(self) -> bool:
        """Whether a step never waits for the host, as far as its graph can show."""
        return self.device.type == "cuda" and all(map(self._is_queued, self.module.graph.nodes))

    def _is_queued(self, node: Node) -> bool:
        is_known = getattr(node.target, "namespace", "aten") in ("aten", "Kernels", "torch_kernels")
        on_host = [x for x in node.all_input_nodes if is_tensor(x) and value(x).is_cpu]
        is_copy = on_host and is_tensor(node) and not value(node).is_cpu
        # These take a scalar by its value.
        is_waiting = is_copy and not calls(node, aten.add, aten.mul, aten.div)
        return is_known and not is_waiting and not calls(node, aten._grouped_mm)

    def _step(self, batch: int) -> fx.GraphModule:
        key = is_fused, joins_quantized = self._fuses_products(batch), batch <= _MOST_QUANTIZED_ROWS
        if key not in self._steps:
            graph, cache = _with_cache(self.module.graph)
            fusion = Fusion(graph, inputs_of(graph)[0])
            for node in graph.find_nodes(op="call_function", target=attend):
                q, _, _, bias, site = node.args
                given = {"q": q} if self.sites[site].is_cross else fusion.attention(node)
                given["bias"] = unless_zeros(bias)
                _replace_by_method(node, "attend_step", (cache, site), given)
            if is_fused:
                fusion.products()
            if joins_quantized:
                fusion.quantized_products()
            self._steps[key] = finished(self.module, graph)
        return self._steps[key]

    def _fuses_products(self, batch: int) -> bool:
        if self.device.type != "cuda":
            return batch <= _MOST_FUSED_ROWS_ON_HOPPER
        element = self.sites[0].dtype
        has_hopper = Target.DEVICE.why_unserved("linear", element, self.device) is None
        limit = _MOST_FUSED_ROWS_ON_HOPPER if has_hopper else _MOST_FUSED_ROWS
        return element in HALVES and batch <= limit


def _has_fp8(device: torch.device) -> bool:
    reason = Target.DEVICE.why_unserved("scaled_gemm", torch.float8_e4m3fn, device)
    return device.type == "cpu" or reason is None


def finished(module: fx.GraphModule | dict[str, Any], graph: fx.Graph) -> fx.GraphModule:
    for node in reversed(graph.nodes):
        # The strides are no longer those that were traced.
        if node.target is aten.view.default:
            node.target = aten.reshape.default
        if not node.users and (is_pure(node) or node.target is ours.decode_linear.default):
            graph.erase_node(node)
    return fx.GraphModule(module, graph)


def _with_cache(original: fx.Graph) -> tuple[fx.Graph, Node]:
    """A copy, and its new first input."""
    graph = fx.Graph()
    cache = graph.placeholder("cache")
    graph.output(graph.graph_copy(original, {}))
    return graph, cache


def _require_served(graph: fx.Graph, sites: Sequence[Site], device: torch.device) -> None:
    # A step has neither the source nor the true number of keys: only attention knows those.
    *_, slots, source = inputs_of(graph)
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node.target is attend:
            q, k, v, bias, site = node.args
            is_cross = sites[site].is_cross
            if is_cross and unless_zeros(bias) is not None:
                raise Declined("its cross-attention has a bias")
            needed.update([q] if is_cross else [q, k, v])
        elif node in needed or (node.op == "call_function" and not is_pure(node)):
            needed.update(node.all_input_nodes)
    stand_ins = (user for user in slots.users if is_tensor(user))
    is_read = any(not calls(user, aten.sym_size) for each in stand_ins for user in each.users)
    if is_read or needed & {slots, source}:
        raise Declined("it uses its mask, its cache or its encoder outside attention")
    experts = [node for node in graph.nodes if calls(node, ours.grouped_gemm, ours.moe)]
    # On a GPU the reference would wait for the offsets, in every layer.
    for node in experts if device.type == "cuda" else ():
        if reason := Target.DEVICE.why_unserved("grouped_gemm", dtype(node), device):
            raise Declined(f"it has experts, and {reason}")


def inputs_of(graph: fx.Graph) -> list[Any]:
    return list(graph.find_nodes(op="placeholder")[-len(Inputs._fields) :])


def unless_zeros(bias: Any) -> Any:
    is_zero = calls(bias, aten.zeros) and not any(
        getattr(user.target, "namespace", "") == "aten" for user in bias.users
    )
    return None if is_zero else bias


def _replace_by_method(
    node: Node, name: str, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
) -> None:
    with node.graph.inserting_before(node):
        method = node.graph.call_method(name, args, kwargs)
    method.meta = node.meta
    node.replace_all_uses_with(method)
    node.graph.erase_node(node)

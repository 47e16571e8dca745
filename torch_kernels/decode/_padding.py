"""The graph of a prompt that leaves out its padding. Attention and the cache keep the batch."""

import copy

import torch
from torch import fx

from torch_kernels.decode._trace import Inputs, attend
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.graph._nodes import aten, is_tensor, rank, value
from torch_kernels.rewrite.padding._own_counts import OwnCounts
from torch_kernels.rewrite.padding._skipping import Options, skip_padding
from torch_kernels.rewrite.padding._worth import Work, least_tokens

# Less does not repay the copies around attention.
_LEAST_PADDING = 0.2
_PRODUCTS_PER_LAYER = 4
_SDPA = aten.scaled_dot_product_attention.default


def repays_packing(module: fx.GraphModule, tokens: torch.Tensor, starts: torch.Tensor) -> bool:
    """`starts` count from the first of `tokens`. For a large prompt, this waits for them."""
    calls = module.graph.find_nodes(op="call_function", target=attend)
    weights = module.graph.find_nodes(op="placeholder")[: -len(Inputs._fields)]
    sizes = [value(x).shape[-2:].numel() for x in weights if is_tensor(x) and rank(x) > 1]
    # The head, and an embedding of its size, cost nothing for all but the last tokens.
    work = Work(
        2 * sum(size for size in sizes if size < max(sizes)) or 1, _PRODUCTS_PER_LAYER * len(calls)
    )
    values = calls[0].args[2]
    least = least_tokens(Target.DEVICE, values, work, packs_attention=False, has_cuda_graphs=False)
    count = tokens.numel()
    return count >= least and int(starts.clamp(min=0).sum()) >= _LEAST_PADDING * count


def without_padding(module: fx.GraphModule) -> fx.GraphModule | None:
    """It takes a last input `(batch, 1, 1, count)`, true for real tokens. None if none fits."""
    module = fx.GraphModule(module, copy.deepcopy(module.graph))
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    tokens = value(inputs[-len(Inputs._fields)])
    with graph.inserting_after(inputs[-1]):
        is_real = graph.placeholder("is_real")
    with tokens.fake_mode:
        is_real.meta["val"] = tokens[:, None, None].bool()
    # To the stage, each is the attention that it knows.
    for node in graph.find_nodes(op="call_function", target=attend):
        with graph.inserting_before(node):
            known = graph.call_function(_SDPA, (*node.args[:3], is_real))
        known.meta = node.meta | {"site": node.args[4]}
        node.replace_all_uses_with(known)
        graph.erase_node(node)
    findings = skip_padding(module, Target.DECODE, OwnCounts(), Options(always=True))
    if all(each.reason for each in findings):
        return None
    for node in [node for node in module.graph.nodes if node.target is _SDPA]:
        with module.graph.inserting_before(node):
            own = module.graph.call_function(attend, (*node.args[:3], None, node.meta["site"]))
        node.replace_all_uses_with(own)
        module.graph.erase_node(node)
    return module

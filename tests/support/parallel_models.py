"""Optimised models under DDP, FSDP2 and tensor parallelism. Each check runs on every rank."""

import collections
import contextlib
import copy
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close

from tests.support.padded import MASKS, reasons
from tests.support.sharded_ops import R, S
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.patterns import fp8_blocks

WIDTH, HIDDEN, HEAD = 32, 48, 8


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, mask=None):
        q, k, v = (p(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for p in (self.q, self.k, self.v))
        heads = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return self.out(heads.transpose(1, 2).flatten(2))


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention, self.mlp = Attention(), GatedMLP()

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))


def _models(depth):
    """Two equal ones. The second stays in one process."""
    model = nn.Sequential(*(Block() for _ in range(depth)), nn.Linear(WIDTH, 8)).double()
    return model, copy.deepcopy(model)


def _backend():
    return Backend(Target.ANY_DTYPE, "aot_eager")


def _replaced(backend):
    findings = (finding for graph in backend.graphs for finding in graph)
    return collections.Counter(finding.pattern for finding in findings if finding.reason is None)


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _assert_trains_alike(model, single, loss_of):
    """Over two steps, so that the second meets updated parameters and a compiled graph."""
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, single)]
    for _ in range(2):
        x = torch.randn(4, 6, WIDTH, dtype=torch.float64)
        loss_of(x).backward()
        single(x).square().mean().backward()
        for (name, expected), ours in zip(
            single.named_parameters(), model.parameters(), strict=True
        ):
            assert_close({name: _whole(ours.grad)}, {name: expected.grad})
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def _assert_data_parallel(mesh, model, single):
    def loss_of(x):
        return model(x.chunk(mesh.size())[mesh.get_local_rank()]).square().mean()

    _assert_trains_alike(model, single, loss_of)


def _assert_both_blocks_are_fused(backend):
    replaced = _replaced(backend)
    counts = [replaced[pattern] for pattern in ("multi_linear", "attention", "gated_mlp")]
    assert counts == [2, 2, 2], replaced
    assert replaced["layer_norm"] + replaced["add_layer_norm"] == 4, replaced


@contextlib.contextmanager
def _buckets_of(size):
    """Gives DDP's options. Dynamo takes the first bucket to be the smallest."""
    with mock.patch.object(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", size):
        yield {"bucket_cap_mb": size / 2**20}


def _compiled_parts():
    return torch._dynamo.utils.counters["aot_autograd"]["total"]


def ddp_trains(mesh, optimized_first, is_split):
    (model, single), backend, parts = _models(2), _backend(), _compiled_parts()
    if optimized_first:
        optimize_with(model, backend)
    with _buckets_of(2**16 if is_split else 2**24) as options:
        model = nn.parallel.DistributedDataParallel(model, **options)
        if not optimized_first:
            optimize_with(model, backend)
        _assert_data_parallel(mesh, model, single)
    assert (_compiled_parts() - parts > 1) == is_split
    _assert_both_blocks_are_fused(backend)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Attention() for _ in range(3))

    def forward(self, x, mask):
        for layer in self.layers:
            x = x + layer(x, mask[:, None, None, :])
        return (x * mask[..., None]).square().mean()


def ddp_skips_padding(mesh):
    """Each rank has another number of tokens."""
    single, backend, parts = Pooled().double(), _backend(), _compiled_parts()
    with _buckets_of(2**14) as options:
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(single), **options)
        optimize_with(model, backend)
        for mask in MASKS["left"].bool(), MASKS["holes"][:, :30].bool():
            x = torch.randn(*mask.shape, WIDTH, dtype=torch.float64)
            model(*(t.chunk(mesh.size())[mesh.get_local_rank()] for t in (x, mask))).backward()
            single(x, mask).backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, single)))
    assert reasons(backend) == [None, None]
    assert _compiled_parts() - parts > 2


def fsdp_skips_padding(mesh):
    from tests.support.optimize_models import VOCABULARY, tiny

    single, backend = tiny("llama", num_hidden_layers=2, use_cache=False).train(), _backend()
    model = copy.deepcopy(single)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimize_with(model, backend, fused_loss=True)
    ids = torch.randint(3, VOCABULARY, MASKS["left"].shape)
    inputs = {"input_ids": ids, "attention_mask": MASKS["left"]}
    inputs["labels"] = ids.masked_fill(MASKS["left"] == 0, -100)
    own = {name: x.chunk(mesh.size())[mesh.get_local_rank()] for name, x in inputs.items()}
    for _ in range(2):
        model(**own, num_items_in_batch=10).loss.backward()
        single(**inputs, num_items_in_batch=10 * mesh.size()).loss.backward()
    found = ([_whole(p.grad) for p in each.parameters()] for each in (model, single))
    assert_close(*found, rtol=1e-4, atol=1e-6)
    assert reasons(backend) == [None]
    assert backend.padding.flops_saved > 0


def fsdp_trains(mesh, optimized_first, per_layer):
    (model, single), backend = _models(2), _backend()
    if optimized_first:
        optimize_with(model, backend)
    for module in (*model[: 2 * per_layer], model):
        fully_shard(module, mesh=mesh)
    if not optimized_first:
        optimize_with(model, backend)
    _assert_data_parallel(mesh, model, single)
    # Per layer, the first block has a graph of its own: its input needs no gradient.
    _assert_both_blocks_are_fused(backend)


def fp8_trains(mesh, is_sharded):
    """Each rank has the whole batch, so the mean of their gradients is a single process's."""
    backends = [Backend(Target.HOPPER, "aot_eager", "fp8") for _ in range(2)]
    wide = 136
    layers = nn.LayerNorm(wide), nn.Linear(wide, wide), nn.GELU(), nn.Linear(wide, wide)
    blocks = (copy.deepcopy(nn.Sequential(*layers)) for _ in range(2))
    single = copy.deepcopy(model := nn.Sequential(*blocks, nn.Linear(wide, 8)).bfloat16())
    if is_sharded:
        for module in (*model[:2], model):
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    models = [optimize_with(*each) for each in zip((model, single), backends, strict=True)]
    optimizers = [torch.optim.SGD(each.parameters(), lr=1) for each in models]
    with mock.patch.object(fp8_blocks, "_BREAK_EVEN", 1):
        for _ in range(2):
            x = torch.randn(4, 6, wide, dtype=torch.bfloat16)
            with torch.profiler.profile() as profile:
                model(x).square().mean().backward()
            assert "Kernels::_fp8_hidden_backward" in {event.name for event in profile.events()}
            single(x).square().mean().backward()
            found, expected = (
                torch.cat([_whole(p.grad).flatten() for p in each.parameters()]) for each in models
            )
            assert (found - expected).norm() < 0.05 * expected.norm()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def _plan(by_sequence):
    """By sequence, the MLP works on DTensors throughout. Attention always gets plain tensors."""
    stream = S(1) if by_sequence else R
    plan = {
        "0.attention.[qkv]": ColwiseParallel(),
        "0.attention.out": RowwiseParallel(output_layouts=stream),
        "0.mlp.gate": ColwiseParallel(use_local_output=not by_sequence),
        "0.mlp.up": ColwiseParallel(use_local_output=not by_sequence),
        "0.mlp.down": RowwiseParallel(output_layouts=stream),
        "1": ColwiseParallel(input_layouts=stream, output_layouts=R),
    }
    if by_sequence:
        gather = PrepareModuleInput(input_layouts=stream, desired_input_layouts=R)
        scatter = PrepareModuleInput(
            input_layouts=R, desired_input_layouts=stream, use_local_output=True
        )
        plan |= {
            "0.attention": gather,
            "0.mlp": gather,
            "0.*_norm": SequenceParallel(),
            "0": scatter,
        }
    return plan


def _collectives(model):
    """Those of one step. CommDebugMode would keep a compiled model from running compiled."""
    x = torch.randn(4, 6, WIDTH, dtype=torch.float64)
    with torch.autograd.profiler.profile() as profile:
        model(x).square().mean().backward()
    names = (event.name for event in profile.function_events)
    return collections.Counter(name for name in names if name.startswith("c10d::"))


def tensor_parallelism_trains(mesh, by_sequence):
    (model, single), backend = _models(1), _backend()
    stock = copy.deepcopy(model)
    for each in (model, stock):
        parallelize_module(each, mesh, _plan(by_sequence))
    optimize_with(model, backend)
    _assert_trains_alike(model, single, lambda x: model(x).square().mean())
    assert _collectives(model) == _collectives(stock) != {}
    replaced = _replaced(backend)
    assert (replaced["linear"], replaced["attention"]) == (8, 1), replaced
    assert replaced["layer_norm"] + replaced["add_layer_norm"] == 2, replaced

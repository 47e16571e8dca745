"""DTensor rules and optimised models, on two processes, against a single one."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

if not dist.is_available():
    pytest.skip("this PyTorch has no torch.distributed", allow_module_level=True)

from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.op_table import NATIVE_OPS, fp8
from tests.support import parallel_models, sharded_ops
from tests.support.ranks import Ranks
from tests.support.sharded_ops import LAYOUTS, R, S, spread
from torch_kernels.ops._core._registration import ROWS
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import RULES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(lambda: tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.stop()


def test_every_native_row_has_a_rule():
    assert {row.name for row in ROWS.values() if isinstance(row, NativeRow)} >= set(RULES)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_right_values_and_sends_only_what_it_must(ranks, name):
    ranks.run(sharded_ops.layout_holds, name)


# gloo cannot send FP8.
@pytest.mark.parametrize("name", [op.name for op in NATIVE_OPS if op not in fp8.OPS])
def test_any_placements_are_right(ranks, name):
    ranks.run(sharded_ops.any_placements_are_right, name, 2)


@pytest.mark.parametrize("name", ["mlp", "layer_norm"])
def test_second_order(ranks, name):
    ranks.run(sharded_ops.second_order_is_right, name)


@pytest.mark.parametrize("name", ["gated_mlp", "attention by groups"])
def test_compile(ranks, name):
    ranks.run(sharded_ops.compiles, name)


@pytest.mark.parametrize(
    "check",
    [
        sharded_ops.autocast_gives_the_unsharded_dtypes,
        sharded_ops.dropout_keeps_replicas_equal,
        sharded_ops.heads_merge_as_a_view,
        sharded_ops.batch_norm_sees_the_whole_batch,
        sharded_ops.fp8_products_send_nothing,
        sharded_ops.unused_outputs_leave_no_gradient,
        sharded_ops.modified_saved_tensors_are_noticed,
        sharded_ops.bad_calls_fail_on_every_rank,
    ],
)
def test_sharded_calls(ranks, check):
    ranks.run(check)


@pytest.mark.parametrize(("optimized_first", "is_split"), [(True, False), (False, True)])
def test_ddp(ranks, optimized_first, is_split):
    ranks.run(parallel_models.ddp_trains, optimized_first, is_split)


def test_ddp_skips_padding(ranks):
    ranks.run(parallel_models.ddp_skips_padding)


def test_fsdp2_skips_padding(ranks):
    ranks.run(parallel_models.fsdp_skips_padding)


@pytest.mark.parametrize(
    ("optimized_first", "per_layer"), [(True, True), (False, True), (True, False)]
)
def test_fsdp2(ranks, optimized_first, per_layer):
    ranks.run(parallel_models.fsdp_trains, optimized_first, per_layer)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_fp8_under_ddp_and_fsdp2(ranks, is_sharded):
    ranks.run(parallel_models.fp8_trains, is_sharded)


@pytest.mark.parametrize("by_sequence", [False, True])
def test_parallelize_module(ranks, by_sequence):
    ranks.run(parallel_models.tensor_parallelism_trains, by_sequence)


def test_the_ops_work_without_torch_distributed():
    script = """
import sys, torch, torch._dynamo
torch.distributed.is_available = lambda: False
import torch_kernels
with torch._subclasses.FakeTensorMode():
    assert torch_kernels.gelu(torch.ones(3)).shape == (3,)
assert "torch_kernels.ops._core._sharding_call" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@pytest.fixture
def square_mesh():
    """One rank of four, whose collectives send nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    yield dist.device_mesh.init_device_mesh("cpu", (2, 2))
    dist.destroy_process_group()


def test_weights_that_are_sharded_crosswise_share_an_input(square_mesh):
    def ones(*placements):
        return spread(torch.ones(8, 8, requires_grad=True), square_mesh, *placements)

    x, weights = ones(R, R), [ones(S(0), S(1)), ones(S(1), S(0))]
    outputs = torch.ops.Kernels.multi_linear_2(x, *weights)
    gradients = torch.autograd.grad(outputs, [x, *weights], [ones(R, R)] * 2)
    assert [each.placements for each in gradients] == [each.placements for each in (x, *weights)]


@pytest.fixture
def gpu_mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(0)
    # One rank sends nothing, so this needs no NCCL.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


@pytest.mark.hopper
def test_shards_run_on_our_kernels(gpu_mesh):
    for name, kernel in {
        "column-wise": "gemm_sm90",
        "row-wise": "gemm_sm90",
        "q, k and v": "gemm_sm90",
        "mlp": "gemm_sm90",
        "gated_mlp": "gemm_sm90",
        "experts by columns": "gemm_sm90",
        "conv2d by batch": "gemm_sm90",
        "add_layer_norm": "norm forward",
        "rope by heads": "rope",
        "attention by groups": "attention_sm90",
        "mean loss": "cross_entropy",
    }.items():
        sharded_ops.is_accurate_in_bfloat16(gpu_mesh, name, kernel)


@pytest.mark.parametrize("name", ["row-wise", "mlp", "mean loss"])
def test_bfloat16(ranks, name):
    ranks.run(sharded_ops.is_accurate_in_bfloat16, name)

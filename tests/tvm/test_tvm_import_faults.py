"""Cases beyond OpInfo's that TVM alone gets wrong, and the errors of a compiled model."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import tvm
from torch.export import Dim

import torch_kernels
import tvm_bridge
from tests.support.opinfo_samples import Case, Together
from tests.support.tvm_models import HOPPER, TARGETS, Function, assert_cuda_compiles
from tvm_bridge import kernel
from tvm_bridge.runtime._targets import EXACT_CUDA_MATH, exact_cuda_math

pytestmark = pytest.mark.slow

aten = torch.ops.aten


def below_the_diagonal(grid, x):
    grid, i = grid.clone(), torch.arange(5)
    grid[:, i + 1, i] = x
    return grid


def with_masked_writes(x):
    x = x.clone()
    x[x > 0] = 2
    return x


def hard_cases(group):
    image, odd = torch.randn(1, 2, 7, 7), torch.tensor([math.nan, math.inf, -1, 0, 3])
    places, resize = torch.tensor([[0, 2, 2], [1, 1, 0]]), F.interpolate
    calls = {
        "resampling": [
            (lambda x: resize(x, (13, 13)), image),
            (lambda x: resize(x, scale_factor=0.5, mode="bilinear"), image),
            (lambda x: resize(x, (3, 9), mode="bilinear", antialias=True), image),
            (lambda x: resize(x, (2, 4), mode="bicubic", antialias=True), image),
            (lambda x: F.avg_pool2d(x, 3, 2, 1, True, divisor_override=5), image),
            (torch.nn.GroupNorm(2, 2, affine=False), image),
        ],
        "indexing": [
            (lambda x, i: x[0, 0][i, i - 2], image, torch.tensor([-1, -5, 3])),
            (below_the_diagonal, torch.zeros(2, 6, 6), torch.randn(2, 5)),
            (lambda x, i: x.scatter_add(1, i, x * 2), torch.randn(2, 3), places),
            (lambda x, i: x.index_put([i[0]], x[0], accumulate=True), torch.randn(3, 3), places),
            (with_masked_writes, odd),
        ],
        "numbers": [
            (F.selu, torch.ones(1)),
            (lambda x: x.any(), torch.tensor([0, -1])),
            (lambda x: (x.log1p() * 1e8, x.expm1() * 1e8, x.tanh() * 1e8), torch.tensor([1e-8])),
            (lambda x: (x.relu(), x * 0, x - x, ~(x < 1), x == x, x.bool()), odd),
            (lambda x: (x / 49).floor(), torch.arange(100.0) * 49),
            (lambda x: (x + x > 100, x * x // 3), torch.tensor([100, 200], dtype=torch.uint8)),
            (lambda x: x.expand(2**25).sum() - 2**25, torch.ones(1)),
            (aten.silu_backward, torch.randn(9), torch.randn(9) * 4),
        ],
    }
    pairs = enumerate(calls[group])
    return [Case(group, str(i), function, (tuple(args), {})) for i, (function, *args) in pairs]


@pytest.mark.parametrize("group", ["resampling", "indexing", "numbers"])
def test_hard_cases(group, device):
    model = Together(hard_cases(group))
    model.assert_right(model.compile(TARGETS[device]), device)


def test_writes_by_index_compile_for_cuda():
    assert_cuda_compiles(Together(hard_cases("indexing")).compile(HOPPER))


def test_a_weight_whose_name_is_no_identifier_compiles_for_cuda():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 2))
    assert_cuda_compiles(tvm_bridge.compile(model, torch.zeros(3, 5).long(), HOPPER))


def test_resampling_and_scatters_at_other_sizes(device):
    def function(x, rows):
        total = x.index_add(2, rows, x[:, :, :2])
        doubled = F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 4), mode="bilinear")
        return total, *doubled, F.adaptive_avg_pool2d(x, 2), x[:, :, -2:].argmax(2)

    args, shapes = (torch.randn(1, 2, 6, 3), torch.tensor([3, 3])), (({2: Dim.DYNAMIC}, None),)
    compiled = tvm_bridge.compile(Function(function), args, TARGETS[device], shapes)
    for height in 4, 11:
        x = torch.randn(1, 2, height, 3)
        found = compiled(x.to(device), args[1].to(device))
        torch.testing.assert_close(found, function(x, args[1]), check_device=False)


@kernel
def pick(x, rows, out):
    for i in range(len(rows)):
        out[i] = x[rows[i], 0]


@kernel
def fifth(x, out):
    out[0] = x[4]


pick_op = pick.as_op("test_tvm_faults::pick", lambda x, rows: x.new_empty(rows.shape))
fifth_op = fifth.as_op("test_tvm_faults::fifth", lambda x: x[:1])

# Functions of a 5 x 3 table and 3 indices, each with the first index that is too low.
INDEXING = {
    "index": (lambda x, i: x[i], -6),
    "embedding": (lambda x, i: F.embedding(i, x), -1),
    "gather": (lambda x, i: x.long().gather(0, i[None]), -1),
    "index_select": (lambda x, i: x.index_select(0, i), -1),
    "index_put": (lambda x, i: x.index_put([i], x[:3]), -6),
    "scatter_add": (lambda x, i: x.scatter_add(0, i[None], x), -1),
    "index_add": (lambda x, i: x.index_add(0, i, x[:3]), -1),
    "one_hot": (lambda x, i: F.one_hot(i, 5), -1),
    "loss": (lambda x, i: torch_kernels.linear_cross_entropy(x[:3], x, i), -1),
    "kernel": (pick_op, -6),
}


def test_a_bad_index_raises_and_spoils_no_later_call(device, tmp_path):
    def function(x, *indices):
        return [each(x, i) for (each, _), i in zip(INDEXING.values(), indices, strict=True)]

    x, good = torch.randn(5, 3), [torch.tensor([4, 0, 2])] * len(INDEXING)
    expected = function(x, *good)
    x, *good = (each.to(device) for each in (x, *good))
    tvm_bridge.compile(Function(function), (x, *good), TARGETS[device]).save(tmp_path / "model.so")
    assert bytes(Path(__file__).parents[2]) not in (tmp_path / "model.so").read_bytes()
    compiled = tvm_bridge.load(tmp_path / "model.so")
    for position, (_, too_low) in enumerate(INDEXING.values()):
        for value in too_low, 5, 2**40:
            indices = list(good)
            indices[position] = torch.tensor([0, value, 1], device=device)
            with pytest.raises(IndexError, match=f"index {value} is out of bounds"):
                compiled(x, *indices)
        torch.testing.assert_close(compiled(x, *good), expected, check_device=False)


def test_one_bad_index_among_many_names_its_layer(device):
    model, ids = torch.nn.Sequential(torch.nn.Embedding(9, 2)), torch.zeros(3, 5).long()
    compiled = tvm_bridge.compile(model, ids, TARGETS[device], ({1: Dim("length")},))
    for place in 0, 1500, -1:
        ids = torch.zeros(3, 1001, dtype=torch.int64, device=device)
        ids.view(-1)[place] = 9
        with pytest.raises(IndexError, match=r"embedding.*\(in 0\): index 9 .* for size 9"):
            compiled(ids)


@pytest.mark.gpu
def test_a_bad_index_is_seen_on_a_busy_side_stream():
    x, rows = torch.randn(5, 3, device="cuda"), torch.zeros(3, dtype=torch.int64, device="cuda")
    compiled = tvm_bridge.compile(Function(INDEXING["index"][0]), (x, rows), "cuda")
    compiled(x, rows)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        with pytest.raises(IndexError, match="index 7 is out of bounds"):
            compiled(x, rows + 7)


def test_an_inlined_kernel_checks_sizes_that_were_not_traced(device):
    shapes = (({0: Dim("length")},),)
    compiled = tvm_bridge.compile(Function(fifth_op), torch.ones(6), TARGETS[device], shapes)
    with pytest.raises(IndexError, match=r"faults.py:\d+: index 4 is out of bounds.*\[3\]"):
        compiled(torch.ones(3, device=device))
    assert compiled(torch.arange(5.0, device=device)).tolist() == [4]


def test_assertions_and_division_by_zero_raise(device):
    def function(a, b):
        torch._assert_async(a[0] != 7, "not {seven}")
        aten._assert_scalar(a.shape[0] != 4, "not four")
        return a // b, a % b

    a, b, shapes = torch.tensor([-(2**63), 9]), torch.tensor([-1, -2]), (({0: Dim.AUTO},) * 2,)
    compiled = tvm_bridge.compile(Function(function), (a, b), TARGETS[device], shapes)
    a, b = a.to(device), b.to(device)
    with pytest.raises(RuntimeError, match="integer division by zero"):
        compiled(a, b + 1)
    with pytest.raises(RuntimeError, match=r"not \{seven\}"):
        compiled(a * 0 + 7, b)
    with pytest.raises(RuntimeError, match="not four"):
        compiled(a.repeat(2), b.repeat(2))
    assert [each.tolist() for each in compiled(a, b)] == [[-(2**63), -5], [0, -1]]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x[x > 0], r"aten\.index"),
        (lambda x: x * x.sum().item(), "_local_scalar_dense"),
        (lambda x: x.view(torch.int32), r"aten\.view\.dtype"),
        (lambda x: x[1:].as_strided([2], [1], 0), "as_strided.*not its input's"),
        (lambda x: x.scatter(0, x.long(), x, reduce="multiply"), r"aten\.scatter\.reduce"),
    ],
)
@pytest.mark.filterwarnings("ignore:The reduce argument")
def test_what_is_not_held_to_pytorch_is_refused(function, name):
    with pytest.raises(NotImplementedError, match=name):
        tvm_bridge.convert_to_relax(Function(function), (4,))


def test_a_model_is_loaded_without_fast_math(tmp_path, monkeypatch):
    def load_module(path):
        seen.update(os.environ)
        return load(path)

    seen, load = {}, tvm.runtime.load_module
    tvm_bridge.compile(Function(torch.neg), torch.ones(2), "llvm").save(tmp_path / "model.so")
    monkeypatch.setattr(tvm.runtime, "load_module", load_module)
    tvm_bridge.load(tmp_path / "model.so")
    assert seen.items() >= EXACT_CUDA_MATH.items()


def test_without_nvcc_nothing_falls_back_to_fast_math(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    compile_cuda = tvm.get_global_func("tvm_callback_cuda_compile")
    target = tvm_bridge.importing.resolve_target(HOPPER)
    with pytest.raises(RuntimeError, match="needs nvcc"), target, exact_cuda_math():
        compile_cuda("")


COMPILE_WITHOUT_A_GPU = """
import sys, torch, tvm_bridge

class Model(torch.nn.Module):
    def forward(self, x):
        return x.sin(), x * 1e-40, 1 / x

target = {"kind": "cuda", "arch": sys.argv[1]}
tvm_bridge.compile(Model(), torch.ones(999), target).save(sys.argv[2])
"""


@pytest.mark.gpu
def test_a_library_compiled_without_a_gpu_gives_the_same_bits(tmp_path):
    arch, path = "sm_{}{}".format(*torch.cuda.get_device_capability()), tmp_path / "model.so"
    command = [sys.executable, "-c", COMPILE_WITHOUT_A_GPU, arch, path]
    subprocess.run(command, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    x = torch.linspace(1, 1e5, 999, device="cuda")
    here = tvm_bridge.compile(Function(lambda x: (x.sin(), x * 1e-40, 1 / x)), x, "cuda")(x)
    torch.testing.assert_close(tvm_bridge.load(path)(x), here, rtol=0, atol=0)
    torch.testing.assert_close(here[0], x.sin())
    assert here[1].all()

"""`convert_to_relax`, `lower` and `compile`."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from torch import nn
from torch.export import Dim

import torch_kernels
import tvm_bridge
from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.support.accuracy import assert_matches
from tests.support.tvm_models import (
    HOPPER,
    TARGETS,
    Block,
    Function,
    assert_cuda_compiles,
    block_args,
    compile_block,
    library_calls,
    without_gpu,
)
from tvm_bridge.importing import lower, resolve_target, schedule_by_default


@pytest.fixture(scope="module")
def block():
    return compile_block("cpu", torch.float32)


@pytest.fixture(scope="module")
def gpu_block():
    return compile_block("cuda", torch.float16)


def test_convert_to_relax_from_a_shape():
    model = nn.Sequential(torch_kernels.nn.Linear(8, 4, activation="relu")).half()
    mod, params = tvm_bridge.convert_to_relax(model, (3, 8), "features")
    assert [each.name for each in mod["main"].params] == ["features", "0.weight", "0.bias"]
    np.testing.assert_array_equal(params["0.bias"].numpy(), model[0].bias.detach().numpy())

    # TVM can build the module as it is, given the functions that it names.
    tvm_bridge.load_library()
    x = torch.randn(3, 8).half()
    main = tvm.relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    out = tvm_bridge.to_torch(main(tvm_bridge.to_tvm(x), *params.values()))
    torch.testing.assert_close(out, model(x))


def test_input_names():
    add, args = Function(torch.add), (torch.ones(2), torch.ones(2))
    for given, names in [("input0", ["input0", "input1"]), (["a", "b"], ["a", "b"])]:
        mod, _ = tvm_bridge.convert_to_relax(add, args, given)
        assert [each.name for each in mod["main"].params] == names
    with pytest.raises(ValueError, match="needs 2 different names"):
        tvm_bridge.convert_to_relax(add, args, ["a", "a"])


def test_weights_are_copied_and_tied_ones_stored_once():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    x = torch.randn(2, 4)
    expected = model(x)
    mod, params = tvm_bridge.convert_to_relax(model, x)
    model[0].weight.detach().zero_()
    assert len(params) == 1
    torch.testing.assert_close(tvm_bridge.compile(mod, x, "llvm", params=params)(x), expected)
    with pytest.raises(ValueError, match="params lacks 1 of the module's weights"):
        tvm_bridge.compile(mod, x, "llvm")


def test_the_library_is_called_only_where_it_serves():
    def calls(dtype, bias_shape, target=HOPPER):
        args = [torch.zeros(shape, dtype=dtype) for shape in [(2, 9, 8), (4, 8), bias_shape]]
        converted = tvm_bridge.convert_to_relax(Function(torch_kernels.linear), args)
        return library_calls(*converted, target)

    assert calls(torch.float16, (4,)) == ["torch_kernels.linear"]
    assert calls(torch.float16, (9, 4)) == []
    assert calls(torch.float64, (4,)) == []
    assert calls(torch.float16, (4,), {"kind": "cuda", "arch": "sm_75"}) == []


def test_scheduled_functions_are_left_alone():
    model, args = Block(), block_args(5)
    lowered = lower(*tvm_bridge.convert_to_relax(model, args), "llvm")
    functions = {name: f for name, f in lowered.functions_items() if name.name_hint != "main"}
    assert not any("tirx.is_scheduled" in function.attrs for function in functions.values())
    for name, function in functions.items():
        lowered[name] = functions[name] = function.with_attr("tirx.is_scheduled", True)
    again = schedule_by_default(lower(lowered, None, "llvm"), "llvm")
    assert all(again[name].same_as(function) for name, function in functions.items())
    assert_matches(tvm_bridge.compile(lowered, target="llvm"), model.in_pytorch, *args)
    with pytest.raises(ValueError, match="lowered for llvm, but the target is cuda"):
        tvm_bridge.compile(lowered, target=HOPPER)


@torch.library.custom_op("tvm_import_test::relu", mutates_args=())
def foreign_relu(x: torch.Tensor) -> torch.Tensor:
    return x + 1


foreign_relu.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(Function(torch.lgamma)), r"aten\.lgamma\.default \(in 0\)"),
        (Function(foreign_relu), r"tvm_import_test\.relu"),
        (nn.Dropout(), "dropout"),
        (nn.MaxPool2d(2, return_indices=True), "max_pool2d_with_indices"),
        (nn.BatchNorm2d(2), r"running_mean.*model\.eval\(\)"),
    ],
    ids=["unknown", "name_clash", "random", "indices", "training"],
)
def test_what_tvm_cannot_import_is_named(model, message):
    with pytest.raises(NotImplementedError, match=message):
        tvm_bridge.convert_to_relax(model, (2, 2, 4, 4))


def test_operators_that_tvm_alone_gets_wrong():
    def function(x, counts):
        scaled = counts * 0.5 + (counts >= 1.5) + counts / (counts + 1) + counts.clamp(min=1)
        return torch.sub(x, x * x, alpha=3), F.layer_norm(x + 1e4, (384,)), x + scaled / len(x)

    args = torch.randn(3, 384), torch.arange(384) % 3
    assert_matches(tvm_bridge.compile(Function(function), args, "llvm"), function, *args)


@pytest.mark.parametrize("mode", [None, "floor", "trunc"])
def test_division_rounds_as_pytorchs(mode):
    def function(counts, x):
        pairs = (counts, 3), (counts, -3), (counts, 2.5), (counts.int(), counts * 2 + 1), (x, 2)
        pairs += (x, counts * 2 + 1), (counts, counts.shape[0] - 10)
        return [torch.div(left, right, rounding_mode=mode) for left, right in pairs]

    args = torch.arange(-7, 8), torch.linspace(-20.3, 20.7, 15).half()
    compiled = tvm_bridge.compile(Function(function), args, "llvm", (({0: Dim.AUTO},) * 2,))
    torch.testing.assert_close(list(compiled(*args)), function(*args))


def test_negative_and_bad_indices():
    def function(table, rows):
        return table[:, -1], table[rows - 2], F.embedding(rows, table)

    table, rows = torch.randn(5, 3), torch.tensor([0, 4])
    compiled = tvm_bridge.compile(Function(function), (table, rows), "llvm")
    torch.testing.assert_close(compiled(table, rows), function(table, rows))
    with pytest.raises(IndexError, match="index 5 is out of bounds for size 5"):
        compiled(table, torch.tensor([5, 0]))


def test_a_dynamic_size_as_a_number():
    def function(x, columns):
        return x / x.shape[1], x.gather(1, columns)

    args = torch.randn(2, 3), torch.tensor([[0], [4]])
    compiled = tvm_bridge.compile(Function(function), args, "llvm", (({1: Dim("width")}, None),))
    with pytest.raises(IndexError, match="index 4 is out of bounds for size 3"):
        compiled(*args)
    wider = torch.randn(2, 5), args[1]
    torch.testing.assert_close(compiled(*wider), function(*wider))


def test_a_dim_whose_guard_can_fail_is_refused():
    def function(x):
        return x * 2 if x.shape[0] % 3 == 0 else x

    with pytest.raises(torch._dynamo.exc.UserError, match=r"Constraints violated \(rows\)"):
        tvm_bridge.compile(Function(function), torch.ones(6), "llvm", (({0: Dim("rows")},),))


def test_a_grouped_convolution_compiles_for_cuda():
    model = nn.Sequential(nn.Conv2d(8, 12, 3, groups=4), nn.SiLU())
    assert_cuda_compiles(tvm_bridge.compile(model, torch.randn(2, 8, 5, 5), HOPPER))


@dtypes(*HALF_DTYPES)
def test_pytorchs_own_layers_in_half_precision(dtype, device):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 96), nn.Softmax(-1)
    )
    model, x = model.eval().to(device, dtype), Maker(device, dtype)(2, 3, 8, 8)
    compiled = tvm_bridge.compile(model, x, TARGETS[device], optimize=False)
    assert_matches(compiled, lambda x: model.to(x.dtype)(x), x)


@pytest.mark.parametrize("rows", [1, 7, 300])
def test_other_batch_sizes(block, rows):
    model, compiled = block
    assert_matches(compiled, model.in_pytorch, *block_args(rows))


def test_strided_offset_and_named_inputs(block):
    _, compiled = block
    x, skip = torch.randn(67, 5, requires_grad=True).T, torch.randn(6, 67)[1:]
    assert torch.equal(compiled(x, skip=skip), compiled(x.contiguous(), skip.clone()))


def test_numpy_and_tvm_inputs(block):
    _, compiled = block
    args = block_args(3)
    expected = compiled(*args).numpy()
    np.testing.assert_array_equal(compiled(*(np.asfortranarray(arg) for arg in args)), expected)
    np.testing.assert_array_equal(compiled(*map(tvm_bridge.to_tvm, args)).numpy(), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: [x], TypeError, r"takes \(x, skip\), but got 1"),
        (lambda x: [x, x.half()], TypeError, "skip has dtype float16, but needs float32"),
        (lambda x: [x, x.numpy()], TypeError, "must be all torch tensors"),
        (lambda x: [x[:, 1:], x], ValueError, r"x has shape \[3, 66\], but needs \[\*, 67\]"),
        (lambda x: [x[0], x], ValueError, r"x has shape \[67\]"),
        (lambda x: [x, x[1:]], ValueError, "needs 3 in dimension 0, to match x"),
        (lambda x: [x[:0], x[:0]], ValueError, "needs at least 1 in dimension 0"),
        (lambda x: [x.repeat(2000, 1)] * 2, ValueError, "needs at most 4096"),
        (lambda x: [x, x.to("meta")], ValueError, "skip is on meta.*but needs to be on cpu"),
    ],
)
def test_bad_inputs(block, change, error, message):
    with pytest.raises(error, match=message):
        block[1](*change(torch.ones(3, 67)))


class Pair(NamedTuple):
    same: torch.Tensor
    constant: torch.Tensor


def test_outputs_keep_their_structure_and_own_their_memory():
    def function(x):
        return {"pair": Pair(x, torch.ones(2)), "list": [x + 1, None, 3]}

    x = torch.zeros(4)
    compiled = tvm_bridge.compile(Function(function), x, "llvm")
    first = compiled(x)
    assert isinstance(first["pair"], Pair)
    for tensor in first["pair"]:
        tensor.fill_(9)
    second = compiled(x + 5)
    assert first["list"][0].tolist() == [1] * 4
    assert second["list"][1:] == [None, 3]
    assert [each.tolist() for each in second["pair"]] == [[5] * 4, [1, 1]]


def test_targets():
    assert resolve_target("llvm").attrs["mcpu"] == tvm.target.codegen.llvm_get_system_cpu()
    assert "mcpu" not in resolve_target({"kind": "llvm"}).attrs
    assert resolve_target(resolve_target(HOPPER)).attrs["arch"] == "sm_90"
    with pytest.raises(ValueError, match='must be "llvm" or "cuda"'):
        resolve_target("opencl")


@without_gpu
def test_cuda_without_a_gpu():
    assert resolve_target("auto").kind.name == "llvm"
    with pytest.raises(RuntimeError, match="finds no GPU"):
        resolve_target("cuda")
    compiled = tvm_bridge.compile(Block(), block_args(2), HOPPER)
    with pytest.raises(RuntimeError, match=r"compiled for a CUDA GPU \(sm_90\)"):
        compiled(*block_args(2))


@pytest.mark.gpu
def test_auto_is_the_real_gpu():
    assert resolve_target().attrs["arch"] == "sm_{}{}".format(*torch.cuda.get_device_capability())


@pytest.mark.gpu
def test_batch_sizes_and_devices_on_the_gpu(gpu_block):
    model, compiled = gpu_block
    for rows in (1, 7, 3000):
        assert_matches(compiled, model.in_pytorch, *block_args(rows, "cuda", torch.float16))
    x, skip = block_args(2, "cuda", torch.float16)
    with pytest.raises(ValueError, match="skip is on cpu, but needs to be on cuda:0"):
        compiled(x, skip.cpu())


@pytest.mark.gpu
def test_the_current_stream(gpu_block):
    _, compiled = gpu_block
    args, new_args = (block_args(300, "cuda", torch.float16, seed) for seed in range(2))
    expected, stream = compiled(*new_args), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        compiled(*args)
        torch._foreach_copy_(args, args)
        # A kernel on any other stream would overtake this wait and read the old values.
        torch.cuda._sleep(400_000_000)
        torch._foreach_copy_(args, new_args)
        result = compiled(*args)
        assert not stream.query(), "the call waited for the stream"
    on_default_stream = compiled(*new_args)
    torch.cuda.synchronize()
    assert torch.equal(result, expected)
    assert torch.equal(on_default_stream, expected)

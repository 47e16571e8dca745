"""Small models for TVM, and checks of what it makes of them."""

import re

import pytest
import torch
import torch.nn.functional as F
import tvm
from torch import nn
from torch.export import Dim

import torch_kernels
import tvm_bridge
from tests.op_table import Maker
from tests.support.toolchain import cuda_toolkit
from tvm_bridge.importing import lower

HOPPER = {"kind": "cuda", "arch": "sm_90"}


TARGETS = {"cpu": "llvm", "cuda": "cuda"}


without_gpu = pytest.mark.skipif(tvm.cuda().exist, reason="needs a machine with no GPU")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


class Block(nn.Module):
    """Our op between two of TVM's own. The odd width makes it use scratch memory."""

    def __init__(self, width=67):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x, skip):
        weight, bias = self.layer.weight, self.layer.bias
        return torch_kernels.linear(x * 2, weight, bias, activation="silu", residual=skip) - x

    def in_pytorch(self, x, skip):
        weight, bias = (each.detach().to(x.dtype) for each in self.layer.parameters())
        return F.silu(F.linear(x * 2, weight, bias)) + skip - x


def block_args(rows, device="cpu", dtype=torch.float32, seed=0):
    make = Maker(device, dtype, seed)
    return make(rows, 67), make(rows, 67)


def compile_block(device, dtype):
    model, rows = Block().to(device, dtype), {0: Dim("rows", max=4096)}
    args = block_args(2, device, dtype)
    return model, tvm_bridge.compile(model, args, TARGETS[device], (rows, rows))


def library_calls(mod, params, target):
    script = lower(mod, params, target)["main"].script()
    return re.findall(r'call_dps_packed\("(.*?)"', script)


def assert_cuda_compiles(compiled):
    """With no GPU, TVM keeps the source and compiles nothing."""
    cuda_toolkit()
    (kernels,) = compiled._module._collect_from_import_tree(lambda module: module.kind == "cuda")
    source = kernels.inspect_source()
    assert "__global__" in source
    with tvm.target.Target(HOPPER):
        assert tvm.support.nvcc.compile_cuda(source, "cubin", "sm_90", compiler="nvcc")

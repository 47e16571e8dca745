"""What the tests of kernels written as Python loops share."""

import contextlib
import dataclasses
import importlib.util
import os
import runpy
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

from tvm_bridge.loops import _build
from tvm_bridge.loops._compiled import CompiledKernel
from tvm_bridge.loops._expressions import constant
from tvm_bridge.loops._statements import (
    Barrier,
    Define,
    Launch,
    Loop,
    Nest,
    Threads,
    walk,
    with_blocks,
)
from tvm_bridge.loops.codegen._tiles import derived
from tvm_bridge.loops.vendors._opencl import find_device
from tvm_bridge.runtime._targets import machine_for, resolve_target

HOPPER = {"kind": "cuda", "arch": "sm_90"}
# Where the variable names a driver, as in CI, the tests fail rather than skip.
NEEDS_OPENCL = pytest.mark.skipif(
    "OCL_ICD_VENDORS" not in os.environ
    and not (importlib.util.find_spec("pyopencl") and find_device()),
    reason="needs pyopencl and an OpenCL driver",
)
ALSO_ON_OPENCL = pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("opencl", marks=NEEDS_OPENCL),
    ],
    indirect=True,
)


def define(path, text):
    """The function `f` of a new file."""
    path.write_text("import math\n" + textwrap.dedent(text))
    return runpy.run_path(str(path))["f"]


def copies(args):
    return [x.copy() if isinstance(x, np.ndarray) else x for x in args]


def in_python(function, *args):
    """The arguments after the plain function has run on copies of them."""
    args = copies(args)
    with np.errstate(all="ignore"):
        function(*args)
    return args


def run_on(device, run, *args):
    """The same for a kernel, to which a GPU's arrays are given as tensors."""
    args = copies(args)
    if device == "cuda":
        args = [torch.from_numpy(x).cuda() if isinstance(x, np.ndarray) else x for x in args]
    run(*args)
    return [x.cpu().numpy() if isinstance(x, torch.Tensor) else x for x in args]


def assert_as_python(kernel, *args, device="cpu", run=None, rtol=0.0):
    expected = in_python(kernel.function, *args)
    for found, wanted in zip(run_on(device, run or kernel, *args), expected, strict=True):
        if rtol:
            np.testing.assert_allclose(found, wanted, rtol=rtol, atol=rtol)
        else:
            np.testing.assert_array_equal(found, wanted)


def variant_of(kernel, *args):
    return kernel._variant(kernel._describe(args, {}).parameters)


def nests_of(kernel, *args):
    """The names of the loops that become threads, for each nest."""
    body = variant_of(kernel, *args).with_nests().body
    nests = [x for x in walk(body) if isinstance(x, Nest)]
    return [" ".join(axis.data.rpartition("_")[0] for axis, _ in x.axes) for x in nests]


def simulated_gpu(kernel, *args, backwards):
    """The kernel with the GPU's schedule and integers, its blocks and threads run one by one."""

    def each(counter, extent, body):
        turn = derived(counter, "in_turn")
        value = extent - 1 - turn if backwards else turn
        return Loop(turn, extent, (Define(counter, value), *body))

    def in_turns(block, launch=None):
        for statement in block:
            if isinstance(statement, Launch):
                yield each(statement.block, statement.blocks, in_turns(statement.body, statement))
            elif isinstance(statement, Threads):
                yield each(launch.thread, constant(launch.threads), statement.body)
            elif not isinstance(statement, Barrier):
                yield with_blocks(statement, lambda inner: in_turns(inner, launch))

    variant, target = variant_of(kernel, *args), resolve_target({"kind": "llvm"})
    programs = [variant.scheduled("cuda", is_fast=flag) for flag in (True, False)]
    workspace = _build.workspace_of(*programs)
    fast, general = (dataclasses.replace(x, body=tuple(in_turns(x.body))) for x in programs)
    functions = _build.to_function(fast, "cpu", "int32"), _build.to_function(general, "cpu", None)
    module = _build.build(_build.to_module(*functions), target)
    compiled = CompiledKernel(module, variant.interface(workspace), machine_for(target))
    compiled.judge = variant.judge("cuda")
    return lambda *given: compiled.run(kernel._describe(given, {}))


@contextlib.contextmanager
def raises_at(error, function, text, match):
    """Expects an error that names the file of `function`, and its line that has `text`."""
    with pytest.raises(error, match=match) as caught:
        yield
    code = function.__code__
    lines = list(enumerate(Path(code.co_filename).read_text().splitlines(), 1))
    lines = lines[code.co_firstlineno - 1 :]
    number, line = next((number, line) for number, line in lines if text in line)
    assert f"{code.co_filename}:{number}: " in str(caught.value)
    assert line.strip() in str(caught.value)

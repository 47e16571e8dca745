"""What the tests of kernels written as Python loops share."""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import os
import runpy
import textwrap
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from tvm_bridge import kernel
from tvm_bridge.loops import _build
from tvm_bridge.loops._compiled import CompiledKernel
from tvm_bridge.loops._expressions import Type, constant, from_bits, load, to_bits
from tvm_bridge.loops._liveness import locals_assigned, locals_needed
from tvm_bridge.loops._statements import (
    Allocate,
    Assign,
    Barrier,
    Define,
    Launch,
    Loop,
    Nest,
    Store,
    contains,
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

ON_EVERY_SCHEDULE = pytest.mark.parametrize(
    "schedule",
    [
        "cpu",
        "simulated",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("opencl", marks=NEEDS_OPENCL),
    ],
)


@kernel
def suppress_in_order(boxes, threshold, keep):
    """Boxes are (x1, y1, x2, y2), best first. The loop over i stays in order; j is parallel."""
    for i in range(len(boxes)):
        if keep[i]:
            area = (boxes[i, 2] - boxes[i, 0]) * (boxes[i, 3] - boxes[i, 1])
            for j in range(i + 1, len(boxes)):
                width = min(boxes[i, 2], boxes[j, 2]) - max(boxes[i, 0], boxes[j, 0])
                height = min(boxes[i, 3], boxes[j, 3]) - max(boxes[i, 1], boxes[j, 1])
                overlap = max(width, 0) * max(height, 0)
                other = (boxes[j, 2] - boxes[j, 0]) * (boxes[j, 3] - boxes[j, 1])
                if overlap / (area + other - overlap) > threshold:
                    keep[j] = False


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

    def on_host(block):
        for statement in block:
            if not isinstance(statement, Launch):
                yield with_blocks(statement, on_host)
                continue
            # Between barriers each thread has the locals, and across them an array has each one's.
            kept = locals_assigned(statement.body) if contains(statement.body, Barrier) else ()
            kept = {
                x: load(f":kept{i}:int64", Type.INT, [statement.thread]) for i, x in enumerate(kept)
            }
            arrays = (Allocate(place.tensor, statement.threads) for place in kept.values())
            body = on_block(statement.body, statement, kept, ())
            yield each(statement.block, statement.blocks, (*arrays, *body))

    def on_block(block, launch, kept, defines):
        """`defines` has those that differ among the threads."""
        for is_together, group in itertools.groupby(block, _needs_all_threads):
            run = tuple(group)
            if is_together:
                inner = functools.partial(on_block, launch=launch, kept=kept, defines=defines)
                yield from (with_blocks(x, inner) for x in run if not isinstance(x, Barrier))
                continue
            own = {launch.thread, *(x.counter for x in defines)}
            written = locals_assigned(run)
            used = written | locals_needed(run)
            restore = (Assign(x, from_bits(y, x.type)) for x, y in kept.items() if x in used)
            save = (Store(y, to_bits(x)) for x, y in kept.items() if x in written)
            yield each(launch.thread, constant(launch.threads), (*restore, *defines, *run, *save))
            for define in (x for x in run if isinstance(x, Define)):
                if own.isdisjoint(define.value.leaves):
                    yield define
                else:
                    defines += (define,)
                    own.add(define.counter)

    variant, target = variant_of(kernel, *args), resolve_target({"kind": "llvm"})
    programs = variant.versions("cuda")
    workspace = _build.workspace_of(*programs)
    programs = (dataclasses.replace(x, body=tuple(on_host(x.body))) for x in programs)
    functions = map(_build.to_function, programs, ["cpu"] * 3, ["int32", None, None])
    module = _build.build(_build.to_module(*functions), target)
    compiled = CompiledKernel(module, variant.interface(workspace), machine_for(target))
    compiled.judge = variant.judge("cuda")
    return lambda *given: compiled.run(kernel._describe(given, {}))


def _needs_all_threads(statement):
    return contains([statement], Barrier | Allocate)


def runner(schedule, kernel, *args):
    """For `ON_EVERY_SCHEDULE`: from arrays like `args` to what they are after a call."""
    run = functools.partial(kernel, target="opencl") if schedule == "opencl" else kernel
    if schedule == "simulated":
        run = simulated_gpu(kernel, *args, backwards=True)
    return functools.partial(run_on, schedule, run)


def assert_exact(schedule, kernel, calls):
    run = runner(schedule, kernel, *calls[0])
    for args in calls:
        for found, wanted in zip(run(*args), in_python(kernel.function, *args), strict=True):
            np.testing.assert_array_equal(found, wanted, err_msg=f"for {np.shape(args[0])}")


def warnings_of(compiled, *args, target=HOPPER):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled.source(*args, target=target, tir=True)
    return [str(each.message) for each in caught]


def from_lines(text, parameters, tmp_path):
    body = "".join(f"\n {line}" for line in text.split("|"))
    return kernel(define(tmp_path / "f.py", f"def f({parameters}):{body}"))


def whole_numbers(*shape, most=4):
    return np.random.default_rng(0).integers(-most, most + 1, shape).astype(np.float32)


def assert_within_ulps(found, exact, ulps):
    found, exact = torch.as_tensor(found), torch.as_tensor(exact, dtype=torch.float64)
    error = abs(found.double().cpu() - exact)
    assert (error <= ulps * torch.finfo(found.dtype).eps * abs(exact)).all(), (found, exact)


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

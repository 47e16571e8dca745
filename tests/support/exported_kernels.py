"""Users' kernels as ops, and the models that the tests of their export share."""

import math
import os
import subprocess
import sys

import torch

import ort_bridge
from tests.support.onnx_models import Function
from tests.support.toolchain import ROOT
from tvm_bridge import kernel


def as_op(outputs):
    return lambda each: each.as_op(f"exported::{each.__name__}", outputs)


@as_op(lambda x, scale, negates: x)
@kernel
def wave(x, out, scale: float = 0.1, negates: bool = False):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            out[i, j] = (-scale if negates else scale) * math.sin(x[i, j]) + i


@as_op([lambda x: x.new_empty(x.shape[0]), lambda x: x.new_empty(x.shape[0], dtype=torch.int16)])
@kernel
def sum_and_count(x, total, positives):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            total[i] += x[i, j]
            if x[i, j] > 0:
                positives[i] += 1


@as_op(lambda x, rows, count: x.new_empty(count, x.shape[1]))
@kernel
def add_rows(x, rows, count: int, out):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            out[rows[i], j] += x[i, j]


@as_op(lambda x: x.new_empty((x.shape[0] + 1) // 2, x.shape[1]))
@kernel
def even_rows(x, out):
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = x[2 * i, j]


@as_op(lambda x: x)
@kernel
def less_first(x, out):
    """On a GPU, `first` passes from one launch to the next through scratch memory."""
    first = x[0, 0] if x.shape[0] > 0 else 0.0
    for i in range(x.shape[0]):
        for j in range(1, x.shape[1]):
            out[i, j] = x[i, j] - first


@as_op(lambda x, y: x)
@kernel
def add(x, y, out):
    for i in range(x.shape[0]):
        out[i] = x[i] + y[i]


def everything(x, rows):
    return (
        wave(wave(x * 2) + 1, -3.0, True) - x,
        wave(x.half()).float(),
        wave(x.bfloat16()).float(),
        *(each.float() for each in sum_and_count(x)),
        add_rows(x.half(), rows, 5).float(),
        even_rows(even_rows(x)),
        less_first(x),
    )


def inputs_of_everything(batch):
    return torch.randint(-8, 8, (batch, 12)) / 4, torch.randint(4, (batch,))


def export(function, args, path, *, is_dynamic=True, cuda_kernels=False, **options):
    """Its inputs are `x0`, `x1` and so on, with a dynamic first axis. Returns the library."""
    shapes = (tuple({0: "batch"} for _ in args),) if is_dynamic else None
    options |= {"dynamic_shapes": shapes, "input_names": [f"x{i}" for i in range(len(args))]}
    ort_bridge.export(Function(function), tuple(args), path, cuda_kernels=cuda_kernels, **options)
    return path.with_suffix(".kernels.so")


def assert_as_pytorch(outputs, function, args):
    """Within a rounding of the narrowest dtype that the models use."""
    expected = function(*args)
    expected = [expected] if isinstance(expected, torch.Tensor) else list(expected)
    torch.testing.assert_close(outputs, expected, rtol=2**-7, atol=1e-5)


def session_of(path, provider="cpu", **options):
    return ort_bridge.create_session(
        path, provider, kernels=path.with_suffix(".kernels.so"), **options
    )


def serve(script, folder, *arguments):
    """Runs it in a process that finds no compiler."""
    paths = os.pathsep.join([str(ROOT), *filter(None, sys.path)])
    environment = os.environ | {"PATH": "", "PYTHONPATH": paths}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )

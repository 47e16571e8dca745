"""Tunes one call of a kernel with MetaSchedule."""

import dataclasses
import math
import os
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import tvm
from torch import Tensor
from tvm import te, tirx
from tvm.target import Target

from tvm_bridge.loops._arguments import Array, Call
from tvm_bridge.loops._build import PIPELINE
from tvm_bridge.loops._cache import cache_folder
from tvm_bridge.loops._compiled import on_stream, shapes_and_scalars
from tvm_bridge.loops._expressions import constant
from tvm_bridge.loops._profile import integer_inputs
from tvm_bridge.loops._statements import scalar, substitute_in
from tvm_bridge.loops._timing import Run, on_copies, race_runs
from tvm_bridge.loops._variant import Variant
from tvm_bridge.loops.codegen._arithmetic import storage_of
from tvm_bridge.loops.codegen._registers import Registers
from tvm_bridge.loops.codegen._tensor_expressions import NotExpressibleError, TensorExpressions
from tvm_bridge.runtime._targets import exact_cuda_math
from tvm_bridge.runtime._tensors import to_torch, to_tvm
from tvm_bridge.schedules._default import schedule_by_default
from tvm_bridge.schedules._matmul import check_sizes
from tvm_bridge.tuning._log import TuningLog
from tvm_bridge.tuning._tasks import Task, fingerprint
from tvm_bridge.tuning._tuner import Tuner


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What `Kernel.tune` found.

    Attributes:
        default_ms: The time of a call with the kernel's own schedule.
        tuned_ms: That with the best schedule found, in the same race.
        is_used: Whether that one is faster and agrees, so that calls now run it.
    """

    default_ms: float
    tuned_ms: float
    is_used: bool


def tune(
    variant: Variant,
    call: Call,
    target: Target,
    default: Run,
    num_trials: int,
    time_limit: float | None,
    log_file: str | os.PathLike[str] | None,
) -> tuple[Tuning, Run]:
    check_sizes(num_trials=num_trials)
    if time_limit is not None and not time_limit > 0:
        raise ValueError(f"time_limit is {time_limit}, but must be more than 0 seconds")
    deadline = time.monotonic() + (time_limit or math.inf)
    try:
        function, inputs, outputs = _as_function(variant, call)
    except NotExpressibleError as error:
        source = variant.source
        message = f"MetaSchedule cannot tune {source.name}, as it {error}"
        raise source.error(source.definition, message) from None

    mod = tvm.IRModule({"main": function})
    task = Task(mod, fingerprint(mod), [variant.program.name], calls=1)
    log = TuningLog(log_file or cache_folder() / "tuning" / f"{task.key}.json")
    Tuner(
        [task], target, log, num_trials=num_trials, early_stopping=math.inf, deadline=deadline
    ).run()
    has_trace = task.best is not None and task.best.trace is not None
    best = (
        task.replay(task.best).mod if task.best and has_trace else schedule_by_default(mod, target)
    )
    with target, exact_cuda_math():
        tuned = _Tuned(tirx.build(best, target, pipeline=PIPELINE)["main"], inputs, outputs)

    times = race_runs({"default": default, "tuned": tuned}, call, may_fail=False)
    is_used = times["tuned"] < times["default"] and _agrees(tuned, default, call, outputs)
    return Tuning(times["default"] / 1000, times["tuned"] / 1000, is_used), tuned


def _as_function(variant: Variant, call: Call) -> tuple[Any, list[str], list[str]]:
    """A function of the old values of some tensors and then the new ones, with their names."""
    verdict = variant.judge(call.device[0])(shapes_and_scalars(call))
    if verdict.may_fail or not verdict.is_fast:
        raise NotExpressibleError("has an index that may be negative or is checked as it runs")
    program = variant.with_nests()
    pairs = list(zip(program.parameters, call.values, strict=True))
    shapes = {x.name: value.shape for x, value in pairs if x.rank is not None and not x.same_as}
    if any(0 in shape or not shape for shape in shapes.values()):
        raise NotExpressibleError("is given an empty tensor, or one without dimensions")
    values = {scalar(x): constant(value) for x, value in pairs if x.dtype == "float"}
    values |= integer_inputs(program, call)
    body = substitute_in(Registers(program).promote(program.body), values)
    tensors = TensorExpressions(dataclasses.replace(program, body=body), shapes)
    outputs = [name for name in shapes if tensors.after[name] is not tensors.before[name]]
    results = [tensors.after[name] for name in outputs]
    inputs = [name for name in shapes if _is_used(tensors.before[name], results)]
    function = te.create_prim_func([*map(tensors.before.get, inputs), *results])
    return function.with_attr("global_symbol", "main"), inputs, outputs


def _is_used(placeholder: Any, tensors: Sequence[Any]) -> bool:
    return any(
        x.op.same_as(placeholder.op) or _is_used(placeholder, x.op.input_tensors) for x in tensors
    )


def _as_torch(array: Array) -> Tensor:
    value = array.value if array.is_plain else array.copy().value
    if not array.is_torch and not value.flags.writeable:
        value = value.copy()  # PyTorch has no read-only tensors.
    return torch.as_tensor(value).detach()


@dataclasses.dataclass(frozen=True)
class _Tuned:
    function: Any
    inputs: Sequence[str]
    outputs: Sequence[str]

    def __call__(self, call: Call) -> None:
        arrays = call.arrays()

        def shared(name: str, *, copy: bool | None) -> Any:
            dtype = getattr(torch, storage_of(arrays[name].dtype))
            return to_tvm(_as_torch(arrays[name]).view(dtype), copy=copy)

        with on_stream(call):
            olds = [shared(name, copy=name in self.outputs or None) for name in self.inputs]
            news = [shared(name, copy=None) for name in self.outputs]
            self.function(*olds, *news)
        for name, new in zip(self.outputs, news, strict=True):
            array, result = arrays[name], to_torch(new).view(getattr(torch, arrays[name].dtype))
            if result.data_ptr() != array.address:
                array.take_values(Array(result if array.is_torch else result.numpy()))
            elif array.is_torch:
                torch.autograd.graph.increment_version(array.value)


def _agrees(tuned: Run, default: Run, call: Call, outputs: Sequence[str]) -> bool:
    """Sums may be reordered, so the last half of the digits may differ."""
    ours, theirs = on_copies(call), on_copies(call)
    tuned(ours)
    default(theirs)
    for name in outputs:
        found, expected = (_as_torch(each.arrays()[name]) for each in (ours, theirs))
        if expected.is_floating_point():
            scale = expected.nan_to_num(0, 0, 0).abs().max().item()
            tolerance = math.sqrt(torch.finfo(expected.dtype).eps) * scale
            is_close = torch.allclose(found, expected, rtol=0, atol=tolerance, equal_nan=True)
        else:
            is_close = torch.equal(found, expected)
        if not is_close:
            warnings.warn(f"The tuned kernel gives another {name}, and is not used.", stacklevel=4)
            return False
    return True

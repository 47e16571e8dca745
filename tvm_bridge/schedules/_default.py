"""Default schedules, for the TIR functions that nobody has tuned."""

import inspect
from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir import dlight
from tvm.target import Target

from tvm_bridge.runtime._targets import TargetLike, resolve_target
from tvm_bridge.schedules._default_cpu import schedule_for_cpu
from tvm_bridge.schedules._plain_sizes import with_plain_sizes

_IS_SCHEDULED = "tirx.is_scheduled"


def schedule_by_default(mod: tvm.IRModule, target: TargetLike = "auto") -> tvm.IRModule:
    """A lowered module with every function scheduled. Those that already are stay as they are."""
    target, mod = resolve_target(target), mod.clone()
    schedule = _schedule_for_gpu if target.kind.name == "cuda" else schedule_for_cpu
    with target:
        for name, function in mod.functions_items():
            if isinstance(function, tvm.tirx.PrimFunc) and not is_scheduled(function):
                scheduled = schedule(with_plain_sizes(function), target)
                mod[name] = scheduled.with_attr(_IS_SCHEDULED, True)
    return mod


def is_scheduled(function: Any) -> bool:
    return bool(function.attrs.get(_IS_SCHEDULED, False))


def _schedule_for_gpu(function: Any, target: Target) -> Any:
    """TVM's own rules, in TVM's order."""
    _name_frozen_modules()
    gpu = dlight.gpu
    for rule in (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction()):
        try:
            schedule = rule.apply(function, target, False)
        except (tvm.s_tir.ScheduleError, tvm.error.InternalError, AssertionError):
            continue  # A rule may find out only midway that it does not fit.
        if schedule is not None and _can_be_lowered(schedule.mod):
            return schedule.mod["main"]
    schedule = gpu.Fallback().apply(function, target, False)
    return function if schedule is None else schedule.mod["main"]


def _can_be_lowered(mod: tvm.IRModule) -> bool:
    """A rule may put channels inside a sum across threads, or a dynamic row in shared memory."""
    transform = tvm.s_tir.transform
    try:
        mod = transform.LowerCrossThreadReduction()(mod)
    except ValueError:
        return False
    for step in (
        transform.LowerInitBlock(),
        transform.PlanAndUpdateBufferAllocationLocation(),
        transform.ConvertBlocksToOpaque(),
        transform.LiftThreadBinding(),
        transform.CompactBufferAllocation(),
    ):
        mod = step(mod)
    blocks: list[Any] = []
    tvm_ffi.structural_walk(mod["main"].body, (tvm.s_tir.SBlock, blocks.append))
    on_chip = [x for block in blocks for x in block.alloc_buffers if x.scope() != "global"]
    simplify = tvm.sym.Analyzer().simplify
    return all(isinstance(simplify(size), tvm.tirx.IntImm) for x in on_chip for size in x.shape)


def _name_frozen_modules() -> None:
    """Cuts a minute from TVM's first import of its tensor-core intrinsics.

    Each of those inspects the stack, and `inspect` searches every loaded module for each frame of
    the import system, unless its cache has the answer.
    """
    for name in ("importlib._bootstrap", "importlib._bootstrap_external", "runpy"):
        inspect.modulesbyfile.setdefault(f"<frozen {name}>", name)

"""The functions of a module that can be tuned, and what is known of each."""

import collections
import dataclasses
import math

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.s_tir import Schedule, Trace

from tvm_bridge.tuning._log import Measurement

_IS_SCHEDULED = "tirx.is_scheduled"


def fingerprint(mod: tvm.IRModule) -> str:
    """A hash that is the same in every process, and ignores names."""
    return f"{tvm_ffi.structural_hash(mod) % 2**64:016x}"


@dataclasses.dataclass(eq=False)
class Task:
    """A function to tune, which the model may have under several names.

    Attributes:
        mod: The function alone, as `main`.
        key: Its fingerprint.
        calls: How many calls of it the model has.
        default: The measurement of its default schedule.
        trials: Those of other schedules.
    """

    mod: tvm.IRModule
    key: str
    names: list[str] = dataclasses.field(default_factory=list)
    calls: int = 0
    default: Measurement | None = None
    trials: list[Measurement] = dataclasses.field(default_factory=list)
    best: Measurement | None = None

    @property
    def seconds(self) -> float:
        """The best time so far, which is infinite before the first."""
        return (self.best and self.best.seconds) or math.inf

    def add(self, measurement: Measurement) -> bool:
        """Returns whether it is the best so far."""
        if measurement.trace is None:
            self.default = measurement
        else:
            self.trials.append(measurement)
        is_best = measurement.seconds is not None and measurement.seconds < self.seconds
        if is_best:
            self.best = measurement
        return is_best

    def replay(self, trial: Measurement) -> Schedule:
        if self.has_half_tensors:
            register_tensor_intrinsics()
        sch = Schedule(self.mod)
        Trace.apply_json_to_schedule(trial.trace, sch)
        return sch

    @property
    def has_half_tensors(self) -> bool:
        return any(param.ty.dtype == "float16" for param in self.mod["main"].params)


def register_tensor_intrinsics() -> None:
    """Tensor-core schedules need this. It takes half a minute, so nothing else asks for it."""
    import tvm.s_tir.tensor_intrin  # noqa: F401


def _is_tunable(func: tvm.ir.BaseFunc) -> bool:
    if not isinstance(func, tirx.PrimFunc) or func.attrs.get(_IS_SCHEDULED):
        return False
    shapes = [getattr(param.ty, "shape", [None]) for param in func.params]
    return all(isinstance(size, tirx.IntImm) and size.value for shape in shapes for size in shape)


def _count_calls(mod: tvm.IRModule) -> collections.Counter[str]:
    calls: collections.Counter[str] = collections.Counter()

    def count(node: relax.Expr) -> None:
        if (
            isinstance(node, relax.Call)
            and node.args
            and isinstance(node.args[0], tvm.ir.GlobalVar)
        ):
            calls[node.args[0].name_hint] += 1

    for func in mod.functions.values():
        if isinstance(func, relax.Function):
            relax.analysis.post_order_visit(func, count)
    return calls


def extract_tasks(mod: tvm.IRModule) -> list[Task]:
    """The distinct functions that `mod` calls, with static shapes and no schedule yet."""
    tasks: dict[str, Task] = {}
    for name, calls in _count_calls(mod).items():
        if _is_tunable(mod[name]):
            alone = tvm.IRModule({"main": mod[name].with_attr("global_symbol", "main")})
            key = fingerprint(alone)
            task = tasks.setdefault(key, Task(alone, key))
            task.names.append(name)
            task.calls += calls
    return list(tasks.values())


def apply_best(mod: tvm.IRModule, tasks: list[Task]) -> tvm.IRModule:
    """A copy of `mod` with each function's best trial, unless its default schedule was faster."""
    tuned = mod.clone()
    for task in tasks:
        if task.best is None or task.best.trace is None:
            continue
        func = task.replay(task.best).mod["main"].without_attr("global_symbol")
        for name in task.names:
            attrs = {**mod[name].attrs, _IS_SCHEDULED: True}
            tuned[tuned.get_global_var(name)] = func.with_attr(attrs)
    return tuned

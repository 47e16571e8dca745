"""`run_auto_scheduler`: its arguments, and the steps from a model to a tuned module."""

import math
import os
import time
from collections.abc import Mapping
from typing import Any

import tvm

from tvm_bridge.importing._lowering import lower
from tvm_bridge.runtime._targets import TargetLike, resolve_target
from tvm_bridge.schedules._matmul import check_sizes
from tvm_bridge.tuning._log import TuningLog
from tvm_bridge.tuning._tasks import apply_best, extract_tasks
from tvm_bridge.tuning._tuner import Tuner


def run_auto_scheduler(
    mod: tvm.IRModule,
    params: Mapping[str, Any] | None,
    target: TargetLike = "cuda",
    num_trials: int = 1000,
    log_file: str | os.PathLike[str] = "tuning_logs/resnet50.json",
    early_stopping: int | None = 600,
    *,
    time_limit: float | None = None,
) -> tvm.IRModule:
    """Tunes a model on this machine with MetaSchedule, showing progress on stderr.

    Args:
        mod: The model, from `convert_to_relax`. It is not changed.
        params: Its weights, from the same call.
        target: As for `compile`.
        num_trials: How many schedules to measure in all, counting those already in the log.
        log_file: Where each measurement is appended, and whence a later call resumes.
        early_stopping: Stop after this many trials in a row have made no function faster.
        time_limit: Start nothing new, and abandon the trials under way, after this many seconds.

    Returns:
        The lowered module with its weights bound, for `compile`. A function is scheduled if a
        trial beat its default schedule, and is otherwise left for `compile` to give it that one.

    Raises:
        RuntimeError: If no trial was valid. It has the last error of the compiler or the device.
    """
    start = time.monotonic()
    check_sizes(num_trials=num_trials)
    if early_stopping is not None:
        check_sizes(early_stopping=early_stopping)
    if time_limit is not None and not time_limit > 0:
        raise ValueError(f"time_limit is {time_limit}, but must be more than 0 seconds")
    resolved = resolve_target(target)
    lowered = lower(mod, params, resolved)
    tasks = extract_tasks(lowered)
    if not tasks:
        raise ValueError(
            "mod has nothing to tune: no unscheduled function with static shapes. To tune the "
            "layers that our kernels would run, give convert_to_relax optimize=False."
        )
    Tuner(
        tasks,
        resolved,
        TuningLog(log_file),
        num_trials=num_trials,
        early_stopping=early_stopping or math.inf,
        deadline=start + (time_limit or math.inf),
    ).run()
    return apply_best(lowered, tasks)

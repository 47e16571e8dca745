"""Which schedules the search may propose: MetaSchedule's, less those that are slow to compile."""

import math

from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from tvm_bridge.tuning._tasks import Task, register_tensor_intrinsics

# TVM goes up to 1024, and the CUDA compiler's time grows with the unrolled code.
_GPU_UNROLL_STEPS = [16, 64, 256]
_MAX_OUTPUTS_PER_THREAD = 64
# A spatial loop is cut into blocks, virtual threads, threads and two serial loops.
_SPATIAL_LEVELS = 5


@derived_object
class _RejectLargeThreadTiles(ms.postproc.PyPostproc):  # type: ignore[misc]
    """Such a kernel is short of registers and of threads, and is the slowest to compile."""

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        """It needs nothing from the context."""

    def apply(self, sch: Schedule) -> bool:
        outputs = 1
        for step, decision in sch.trace.decisions.items():
            if step.kind.name == "SamplePerfectTile" and len(decision) == _SPATIAL_LEVELS:
                _, virtual_threads, _, *serial = map(int, decision)
                outputs *= virtual_threads * math.prod(serial)
        return outputs <= _MAX_OUTPUTS_PER_THREAD

    def clone(self) -> ms.Postproc:
        return _RejectLargeThreadTiles()

    def __str__(self) -> str:
        return "RejectLargeThreadTiles"


def design_space(task: Task, target: Target) -> ms.SpaceGenerator:
    kind = target.kind.name
    if kind == "cuda" and task.has_half_tensors:
        register_tensor_intrinsics()
        kind = "cuda-tensorcore"
    rules, checks = list(ms.ScheduleRule.create(kind)), list(ms.Postproc.create(kind))
    if kind == "cuda":
        unroll = ms.schedule_rule.ParallelizeVectorizeUnroll(
            max_jobs_per_core=-1, max_vectorize_extent=-1, unroll_max_steps=_GPU_UNROLL_STEPS
        )
        rules = [unroll if isinstance(rule, type(unroll)) else rule for rule in rules]
        checks.insert(0, _RejectLargeThreadTiles())  # Before the checks that lower the kernel.
    return ms.space_generator.PostOrderApply(
        sch_rules=rules, postprocs=checks, mutator_probs=ms.Mutator.create(kind)
    )

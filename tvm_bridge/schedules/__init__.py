"""A matrix product scheduled by hand, with the means to time and check any schedule of it."""

from tvm_bridge.schedules._cpu import apply_schedule_primitives
from tvm_bridge.schedules._evaluate import benchmark_schedule, verify_correctness
from tvm_bridge.schedules._gpu import apply_gpu_schedule
from tvm_bridge.schedules._matmul import create_matmul_module

__all__ = [
    "apply_gpu_schedule",
    "apply_schedule_primitives",
    "benchmark_schedule",
    "create_matmul_module",
    "verify_correctness",
]

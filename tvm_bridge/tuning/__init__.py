"""Tuning a model's functions with MetaSchedule."""

from tvm_bridge.tuning._run import run_auto_scheduler

__all__ = ["run_auto_scheduler"]

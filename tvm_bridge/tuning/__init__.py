"""Tuning TIR functions with MetaSchedule."""

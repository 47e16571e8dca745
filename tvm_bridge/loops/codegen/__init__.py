"""Schedules the statements for a device, and emits TIR."""

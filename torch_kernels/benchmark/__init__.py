"""Timing that stays fair on a power-limited GPU."""

from torch_kernels.benchmark._race import Replay, input_set_count, race, race_on_host

__all__ = ["Replay", "input_set_count", "race", "race_on_host"]

"""The parts of the harness that calibrate.py builds its own race from."""

from torch_kernels.benchmark import calls_per_graph, make_check, make_input_sets

__all__ = ["calls_per_graph", "make_check", "make_input_sets"]

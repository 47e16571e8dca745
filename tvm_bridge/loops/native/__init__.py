"""Kernels as plain C functions, for a runtime that has neither Python nor TVM."""

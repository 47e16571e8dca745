"""Convolution and batch norm."""

"""Grouped products, for mixtures of experts."""

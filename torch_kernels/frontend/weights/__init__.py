"""Quantising a model's weights, and the layouts in which checkpoints store them."""

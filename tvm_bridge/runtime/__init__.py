"""Runs compiled code and shares tensors. Only what takes torch tensors imports torch."""

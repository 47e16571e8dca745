"""Runs what treats tokens one by one on only those that a result depends on."""

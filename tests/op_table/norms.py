"""The norms."""

OPS = ()

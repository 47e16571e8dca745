"""Rotary embedding."""

OPS = ()

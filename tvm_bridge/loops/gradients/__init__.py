"""Reverse-mode differentiation, from a parsed program to another."""

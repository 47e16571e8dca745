"""Races those cases."""

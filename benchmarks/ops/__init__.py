"""The cases of single ops and layers."""

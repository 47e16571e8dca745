"""The rewrite of an exported program, for the bridges."""

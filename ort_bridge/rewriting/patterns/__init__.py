"""Each function here is tried on every node of a file, and may replace its result."""

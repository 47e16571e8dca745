"""Products whose time is that of reading the weights."""

"""Popular families of models: how much of each runs on our kernels, and how fast."""

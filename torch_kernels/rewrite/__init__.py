"""One pass that finds our ops' computations in a graph, and the ways to apply it to a model."""

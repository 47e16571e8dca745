"""The patterns. Each looks at one node, and replaces the computation that ends or starts there.

Small ones build on each other: a product becomes `linear`, which then takes its activation, joins
the next layer as `mlp`, and last takes its residual.
"""

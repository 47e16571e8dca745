"""The MLPs, `multi_linear` and the loss."""

OPS = ()

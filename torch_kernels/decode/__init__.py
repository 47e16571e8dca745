"""The generation loop, over a traced decoder. It knows no model library."""

"""What is particular to the models of transformers."""

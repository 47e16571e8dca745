"""The output layer with its cross entropy."""

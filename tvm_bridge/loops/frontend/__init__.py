"""From a Python function to typed statements."""

"""What can be proved of those statements: bounds, dependences and sums."""

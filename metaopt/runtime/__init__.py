"""`compose`, and the optimizer that it returns."""

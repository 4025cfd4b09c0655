"""Runs a rank of a job that does not exist, on tensors without memory, to learn what it costs."""

"""Finds a model's blocks, and wraps their forward."""

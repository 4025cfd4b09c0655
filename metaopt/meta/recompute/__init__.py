"""Activation checkpointing."""

from metaopt.meta.recompute import member  # noqa: F401

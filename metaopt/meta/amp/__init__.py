"""Automatic mixed precision."""

from metaopt.meta.amp import member  # noqa: F401

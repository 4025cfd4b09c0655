"""Checkpoints that are complete or absent, and that resume at any size."""

from metaopt.checkpoint.load import load
from metaopt.checkpoint.rotation import Checkpoints
from metaopt.checkpoint.save import save

__all__ = ["Checkpoints", "load", "save"]

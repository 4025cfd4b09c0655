"""Writes a model's whole weights in the format that other tools load."""

from metaopt.export.save import save_pretrained

__all__ = ["save_pretrained"]

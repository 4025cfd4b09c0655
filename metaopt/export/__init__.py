"""Gives a model's whole weights in the forms that other tools load."""

from metaopt.export.save import save_pretrained
from metaopt.export.weights import named_weights

__all__ = ["named_weights", "save_pretrained"]

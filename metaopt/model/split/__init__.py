"""Tensors that are split over the ranks of an axis, and the rules by which operations follow them.

Tensor, sequence, loss and context parallel all rest on this, and none needs a check of its own.
"""

from metaopt.model.split import (  # noqa: F401
    attention,
    dimensions,
    elementwise,
    losses,
    products,
    shapes,
)

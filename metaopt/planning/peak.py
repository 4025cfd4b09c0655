"""The most memory that a rank holds while it trains on batches of a given shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class BatchShape(NamedTuple):
    """One micro-batch of one rank."""

    size: int
    length: int | None = None

    def __str__(self) -> str:
        return f"batches of {self.size}{f' × {self.length}' if self.length else ''}"


class Stage(NamedTuple):
    """Bytes for one rank of the pipeline axis."""

    weights: float
    activations: float
    peak: float
    sent: float
    """For one update."""


class Peak(NamedTuple):
    """The most bytes that a rank holds in training, and those that forward leaves for backward."""

    batch: BatchShape
    total: float
    activations: float
    stages: Sequence[Stage] = ()
    """One for each rank of a pipeline. `total` and `activations` are those of the fullest."""

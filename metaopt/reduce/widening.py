"""Turns sums that arrived in half precision into the window's totals."""

from __future__ import annotations

import torch

from metaopt import torch_private


class Widening:
    """Does target ← factor·source for several buckets at once, which spares launches.

    Args:
        budget: The bytes of sources that may wait, and that would otherwise be free. With 0,
            none waits.
    """

    def __init__(self, budget: int = 0) -> None:
        self.budget = budget
        self._targets: list[torch.Tensor] = []
        self._sources: list[torch.Tensor] = []
        self._factors: list[float] = []
        self._held = 0

    def add(self, target: torch.Tensor, source: torch.Tensor, factor: float, held: int) -> None:
        """`held` is the number of bytes that `source` keeps from being freed."""
        self._targets.append(target)
        self._sources.append(source)
        self._factors.append(factor)
        self._held += held
        if self._held >= self.budget:
            self.finish()

    def finish(self) -> None:
        torch_private.copy_all(self._targets, self._sources)
        torch_private.multiply_all(self._targets, self._factors)
        self._targets, self._sources, self._factors, self._held = [], [], [], 0

"""Weights a gradient on its way between ranks whose micro-batches have unequal weights.

Backward runs on each rank's own mean loss, and the weight is applied to the result. So a gradient
that leaves for another rank is multiplied by this rank's weight, and one that arrives is divided.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from metaopt.comm.group import Group


@dataclass(eq=False)
class Crossing:
    """How gradients cross ranks in one backward pass."""

    factor: float
    """Brings this rank's gradients into the unit that all ranks share."""
    same_batch: frozenset[int]
    """The ranks that read this rank's batch, and so have its weight."""
    has_happened: bool = False
    accounted_for: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
    """Surrounds collectives that have the weight, or carry no gradient."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        global _current
        earlier, _current = _current, self
        try:
            yield
        finally:
            _current = earlier


_current: Crossing | None = None
"""Not a context variable, since autograd has threads of its own for GPUs."""

unweighted_ranks: set[int] = set()
"""Those with which a backward pass that knew no weight has exchanged gradients."""


def exchange_gradient(
    collective: Callable[[torch.Tensor], torch.Tensor], gradient: torch.Tensor, group: Group
) -> torch.Tensor:
    """In a backward method: `collective(gradient)`, where ranks may have unequal weights.

    `collective` must be linear and run on `group`. Its result may be changed in place.
    """
    if _current is None or _current.same_batch.issuperset(group.ranks):
        return collective(gradient)
    _current.has_happened = True
    with _current.accounted_for():
        if (factor := _current.factor) == 1:
            return collective(gradient)
        return collective(gradient * factor).div_(factor)


def is_applied() -> bool:
    """Whether any composed optimizer is running a backward pass."""
    return _current is not None


def note_if_unweighted(group: Group) -> None:
    if _current is None:
        unweighted_ranks.update(group.ranks)

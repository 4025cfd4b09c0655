"""Which items of an epoch have been used, in a form that any number of ranks can go on from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

Usage = list[int | torch.Tensor]
"""What one rank has used of its share, with an entry for each time that it was interrupted. A
number stands for that many items from the front of what was left. A tensor lists the indices."""


class Position(NamedTuple):
    """One rank's place in the data, as a checkpoint holds it."""

    epoch: int
    earlier: list[list[Usage]]
    """Every rank's usage, for each number of ranks that the epoch had before the present one."""
    usage: Usage | None
    """This rank's, or `None` between two epochs."""
    exact: bool = True
    """False if `usage` may include items that were fetched ahead, and never reached the loop."""

    @classmethod
    def of_version_1(cls, epoch: int, start: int, used: int, begun: bool) -> Position:
        return cls(epoch, [[[start]]] if start else [], [used] if begun else None)


class Progress(NamedTuple):
    """All ranks' place in an interrupted epoch."""

    splits: list[list[Usage]]
    exact: bool

    def of_rank(self, rank: int, ranks: int) -> tuple[list[list[Usage]], Usage]:
        """`earlier` and `usage`. On as many ranks as before, each goes on with its own share."""
        if len(self.splits[-1]) == ranks:
            return self.splits[:-1], self.splits[-1][rank]
        return self.splits, []


def merge(positions: Sequence[Position], size: int) -> tuple[int, Progress | None]:
    """The epoch that the data ranks go on with, and how far they had got in it."""
    begun = [position for position in positions if position.usage is not None]
    if not begun:
        return max(position.epoch for position in positions), None
    first = min(begun, key=lambda position: position.epoch)
    # In a loop without `iterate`, a rank with a short share may have finished the epoch.
    usages: list[Usage] = [[size] if p.epoch > first.epoch else p.usage or [] for p in positions]
    return first.epoch, Progress([*first.earlier, usages], all(p.exact for p in begun))


def left_by(order: torch.Tensor, usages: Sequence[Usage]) -> torch.Tensor:
    """What these ranks, which take turns along `order`, have not used of it."""
    if not usages:
        return order
    ranks = len(usages)
    left = torch.cat([_without(order[rank::ranks], usage) for rank, usage in enumerate(usages)])
    # A batch sampler may have dealt a rank the items of another's share.
    listed = [used for usage in usages for used in usage if not isinstance(used, int)]
    is_left = torch.zeros(int(order.max()) + 1 if len(order) else 0, dtype=torch.bool, device="cpu")
    is_left[_without(left, listed)] = True
    return order[is_left[order]]


def as_indices(batches: Sequence[Any], drawn: torch.Tensor) -> torch.Tensor | None:
    """The indices in `batches`, or `None` if they hold anything but items of `drawn`."""
    try:
        flat = [index for batch in batches for index in batch]
        indices = torch.tensor(flat, dtype=torch.int64, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        return None
    return indices if indices.ndim == 1 and torch.isin(indices, drawn).all() else None


def _without(share: torch.Tensor, usage: Sequence[int | torch.Tensor]) -> torch.Tensor:
    for used in usage:
        share = share[used:] if isinstance(used, int) else share[~torch.isin(share, used)]
    return share

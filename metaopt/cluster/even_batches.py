"""Deals each window's items among its ranks and micro-batches, so that their costs are even."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Sequence
from typing import Any

import torch

from metaopt.cluster.progress import Usage, left_by
from metaopt.cluster.sampler import Pass, ShareSampler
from metaopt.errors import MetaoptError


class EvenBatches(ShareSampler):
    """Yields lists of indices. They differ in length, and have `batch_size` items on average."""

    def __init__(
        self, costs: Any, batch_size: int, rank: int, world_size: int, shuffle: bool, seed: int
    ) -> None:
        self._costs = _checked(costs)
        if type(batch_size) is not int or batch_size < 1:
            raise MetaoptError(f"batch_size must be a whole number above 0, but is {batch_size!r}.")
        self.batch_size = batch_size
        super().__init__(len(self._costs), rank, world_size, shuffle, seed)

    def __len__(self) -> int:
        return len(self._dealt(*self._used_so_far()).steps())

    def _pass_over(self, earlier: list[list[Usage]], usage: Usage, skip: int) -> Pass:
        """Its indices number the micro-batches."""
        epoch = self._dealt(earlier, usage)
        own = Pass(self.epoch, earlier, usage, epoch.steps(), skip, skip)
        own.batch_at = functools.cache(epoch.batch)
        return own

    def _dealt(self, earlier: list[list[Usage]], usage: Usage) -> _Epoch:
        order = functools.reduce(left_by, earlier, self._order())
        is_left = torch.zeros(len(self._costs), dtype=torch.bool, device="cpu")
        is_left[left_by(order, self._usages_like(usage))] = True
        sizes = self._world_size, self._micro_batches, self.batch_size
        return _Epoch(order, is_left, self._costs, self._rank, *sizes)


class _Epoch:
    """It is dealt as if it were new, less what is used. So a resumed run gets the same batches."""

    def __init__(
        self,
        order: torch.Tensor,
        is_left: torch.Tensor,
        costs: torch.Tensor,
        rank: int,
        ranks: int,
        micro_batches: int,
        batch_size: int,
    ) -> None:
        self._order, self._is_left, self._costs = order, is_left, costs
        self._rank, self._ranks, self._micro_batches = rank, ranks, micro_batches
        self._in_step = ranks * batch_size
        self._in_window = self._in_step * micro_batches
        self._latest: tuple[int, list[list[int]]] = -1, []

    def steps(self) -> torch.Tensor:
        """The micro-batches in which this rank has an item."""
        counts = self._is_left[self._order].cumsum(0)[self._in_window - 1 :: self._in_window]
        left = counts.diff(prepend=counts.new_zeros(1)).tolist()
        steps: list[int] = []
        for window, count in enumerate([*left, -1]):  # The last one is not full.
            own = range(window * self._micro_batches, (window + 1) * self._micro_batches)
            if count:
                steps += own if count == self._in_window else filter(self.batch, own)
        return torch.tensor(steps, dtype=torch.int64, device="cpu")

    def batch(self, step: int) -> list[int]:
        window, place = divmod(step, self._micro_batches)
        if self._latest[0] != window:
            self._latest = window, self._batches_of(window)
        batches = self._latest[1]
        return [i for i in batches[place] if self._is_left[i]] if place < len(batches) else []

    def _batches_of(self, window: int) -> list[list[int]]:
        items = self._order[window * self._in_window :][: self._in_window]
        costs = dict(zip(items.tolist(), self._costs[items].tolist(), strict=True))
        steps = -(-len(items) // self._in_step)
        own = deal(list(costs), costs, self._ranks, steps)[self._rank]
        return deal(own, costs, min(steps, len(own)), 1)


def deal(items: Sequence[int], costs: dict[int, float], hands: int, least: int) -> list[list[int]]:
    """The costliest item that is left goes to the lightest hand. Each gets `least`, if it can."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads, owed = [(0.0, 0, hand) for hand in range(hands)], hands * least
    ordered = sorted(items, key=lambda item: -costs[item])
    if len(items) < owed:
        return [ordered[hand::hands] for hand in range(hands)]
    for index, item in enumerate(ordered):
        while len(items) - index == owed and loads[0][1] >= least:
            heapq.heappop(loads)
        load, count, hand = loads[0]
        heapq.heapreplace(loads, (load + costs[item], count + 1, hand))
        dealt[hand].append(item)
        owed -= count < least
    return dealt


def _checked(costs: Any) -> torch.Tensor:
    try:
        values = torch.as_tensor(costs, dtype=torch.float64, device="cpu").clone()
    except (TypeError, ValueError, RuntimeError):
        values = torch.zeros((), device="cpu")
    if values.ndim != 1:
        raise MetaoptError(
            f"costs must be a list with a number for each item, but is {costs!r:.80}."
        )
    for index in (~(values.isfinite() & (values >= 0))).nonzero()[:1].flatten().tolist():
        raise MetaoptError(f"costs[{index}] is {values[index]}, but must be finite and 0 or more.")
    return values

"""Notices gradients that have crossed ranks without their weights, which may have been unequal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch.distributed as dist

from metaopt import torch_private
from metaopt.comm import crossing
from metaopt.comm.group import Group
from metaopt.errors import MetaoptError
from metaopt.reduce.weighting import Weighting


class UnweightedCollectives:
    """Watches one window after another.

    Args:
        data: The ranks whose weights must be equal if that has happened.
        other_batches: The ranks of the replica that read another batch, if they can be watched.
        is_ours: Whether only metaopt uses the process group of that name.
    """

    def __init__(
        self, data: Group, other_batches: frozenset[int], is_ours: Callable[[str], bool]
    ) -> None:
        self._data, self._others, self._is_ours = data, other_batches, is_ours
        self._handles: list[dist.ProcessGroup] = []
        self._counters: list[Callable[[], int]] = []
        self._expected = 0
        crossing.unweighted_ranks.clear()
        self.forget()

    def forget(self) -> None:
        self.were_seen = False
        self._weights: list[float] = []

    def note(self, weight: float) -> None:
        """For each backward pass, or micro-batch with none."""
        self._weights.append(weight)
        self.were_seen |= not self._others.isdisjoint(crossing.unweighted_ranks)
        crossing.unweighted_ranks.clear()

    @contextlib.contextmanager
    def watching(self, weighting: Weighting) -> Iterator[None]:
        """Around autograd. No hook tells of a collective, so it counts them."""
        if weighting.is_in_loss or not self._others:
            yield
            return
        weighting.crossing.accounted_for = self._accounted_for
        self._expected = self._launched()
        with torch_private.surrounding_recomputation(self._accounted_for):
            yield
        self.were_seen |= self._launched() > self._expected

    @contextlib.contextmanager
    def _accounted_for(self) -> Iterator[None]:
        surplus = self._launched() - self._expected
        try:
            yield
        finally:  # A recomputation may end by an exception.
            self._expected = self._launched() - surplus

    def require_equal_weights(self, replica: Group) -> None:
        """Collective over the replica, if any of its ranks has seen one."""
        views = self._data.gather_objects(self._weights)
        if replica.largest([any(view != views[0] for view in views)])[0]:
            raise MetaoptError(
                "A collective ran in a backward pass where the ranks' weights could not be applied "
                "to it, and those differ, so the window is dropped. Exchange gradients with "
                "cluster.gather, torch.distributed.nn, or an autograd function that calls "
                "torch.distributed itself, outside hooks and compiled code, and run that backward "
                "pass with optimizer.backward. Or give all ranks one weight."
            )

    def _launched(self) -> int:
        if (handles := torch_private.process_groups()) != self._handles:
            self._handles, device = handles, self._data.device
            watched = filter(self._is_watched, handles)
            self._counters = [torch_private.collective_counter(each, device) for each in watched]
        return sum(count() for count in self._counters)

    def _is_watched(self, handle: dist.ProcessGroup) -> bool:
        crosses = not self._others.isdisjoint(dist.get_process_group_ranks(handle))
        return crosses and not self._is_ours(handle.group_name)

"""How replicas export their mean, once, without changing their state or asking the lighthouse.

Each replica of the last meeting offers its values, and waits for those with lower numbers to have
their turn. In its own turn it writes the export, unless that is there already. So one replica
writes, and if it dies, the next one does. A replica that trains on instead is left out.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

import torch

from metaopt.elastic.membership import Membership
from metaopt.elastic.quorum import Report
from metaopt.elastic.transport import memory_of

_POLL_SECONDS = 0.02


class ExportRound:
    """Its methods are collective over the replica. `values` are flat, and on the CPU."""

    def __init__(self, membership: Membership, values: Sequence[torch.Tensor]) -> None:
        self._membership, self._meetings, self._values = membership, membership.meetings, values
        self.standing = membership.begin_export()
        self._offer = f"export-{self.standing.lineage}-{self.standing.step}"
        self._arrived = [self.standing.meetings, self.standing.step, False]
        self._finished = [self.standing.meetings, self.standing.step, True]

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        membership, server = self._membership, self._meetings.server
        server.post(self._offer, list(map(memory_of, self._values)))
        self._meetings.group.gather_objects(None)  # All ranks offer before the first one says so.
        membership.announce(self._arrived)
        try:
            self._wait_for(membership.predecessors(), self._finished)
            yield
            membership.announce(self._finished)
            self._wait_for(membership.peers(), self._finished)  # They may have other folders.
        finally:
            membership.announce(self._finished)
            server.withdraw(self._offer)

    def mean(self) -> list[torch.Tensor]:
        """Over this replica and those that have come. Integers stay this replica's."""
        meetings, peers = self._meetings, self._membership.peers()
        self._wait_for(peers, self._arrived)
        own = {i: each for i, each in enumerate(self._values) if _has_mean(each)}
        # A mean of differences leaves what the replicas have in common exactly as it is.
        gaps = {i: torch.zeros_like(each, dtype=_wide(each)) for i, each in own.items()}
        theirs, count = [torch.empty_like(each) for each in self._values], 1
        for peer in peers:
            address, room = peer.addresses[meetings.group.rank], list(map(memory_of, theirs))
            if not meetings.attempt(meetings.server.fetch, address, self._offer, room, 0)[1]:
                count += 1
                for i, each in own.items():
                    gaps[i] += torch.where(theirs[i] == each, 0, theirs[i].to(_wide(each)) - each)
        for i, each in own.items():
            theirs[i].copy_(gaps.pop(i).div_(count).add_(each))
        return [theirs[i] if i in own else each for i, each in enumerate(self._values)]

    def _wait_for(self, peers: Sequence[Report], point: list[int]) -> None:
        """Until each has got that far, or is lost."""

        def wait() -> None:
            deadline = time.monotonic() + self._meetings.longest_wait
            for peer in peers:
                while time.monotonic() < deadline:
                    status = self._membership.status_of(peer)
                    if status is None or status.point >= point:
                        break
                    time.sleep(_POLL_SECONDS)

        self._meetings.on_first(wait)


def _has_mean(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)

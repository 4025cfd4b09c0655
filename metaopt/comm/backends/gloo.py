"""Collectives for CPU tensors over gloo."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from metaopt import torch_private
from metaopt.comm.faults import communicating
from metaopt.comm.group import Addressed, Group, Transfer, places
from metaopt.comm.layout import cut
from metaopt.comm.meter import meter

Parts = Sequence[Sequence[torch.Tensor]]
"""For each rank, the flat tensors that it has and the others lack."""


class GlooGroup(Group):
    """gloo's reduce-scatter and all-gather send twice what is needed, or copy it. These don't."""

    OWN_MESSAGE_BYTES = 128 * 1024
    """From this size on, a message of its own is cheaper for a tensor than two copies."""
    MOST_PAIRED_RANKS = 8
    """Among more, a ring is cheaper for a few numbers than a message to each rank."""

    def reduces_in_two_phases(self, dtype: torch.dtype) -> bool:
        return dtype.itemsize == 2  # gloo would round at every hop.

    def largest(self, numbers: Sequence[int]) -> list[int]:
        if not 1 < self.size <= self.MOST_PAIRED_RANKS:
            return super().largest(numbers)
        rows = torch.tensor([numbers] * self.size, dtype=torch.long, device="cpu")
        self._count(rows.nbytes)
        Transfer(self._swap_rows(rows)).wait()
        return rows.amax(0).tolist()

    def _swap_rows(self, rows: torch.Tensor, tag: int = 0) -> list[Any]:
        """Start to copy `rows[r]`, a few numbers, from rank r to the others.

        Paired sends take one hop, and no turn of a worker thread that a transfer may be holding.
        """
        with communicating("exchanging a few numbers"):
            works = [self._irecv(rows[peer], peer, tag) for peer in self._peers()]
            return works + [self._isend(rows[self.rank], peer, tag) for peer in self._peers()]

    def start_reduce_scatter(
        self, flat: torch.Tensor, bounds: Sequence[int], out: torch.Tensor | None = None
    ) -> Transfer:
        self._count(flat.nbytes)
        sizes = [stop - start for start, stop in itertools.pairwise(bounds)]
        start, stop = bounds[self.rank], bounds[self.rank + 1]
        own = flat[start:stop]
        received = self.scratch.take((self.size - 1) * len(own), flat.dtype, flat.device)

        # Once to the ranks below and once to those above, since a single all-to-all would also
        # copy our own chunk. Paired sends would not, but can't say whether they have arrived.
        below, above = range(self.rank), range(self.rank + 1, self.size)
        from_below, from_above = received.split([len(below) * len(own), len(above) * len(own)])
        works = [
            self._start(
                dist.all_to_all_single,
                incoming,
                outgoing,
                [len(own) if peer in senders else 0 for peer in range(self.size)],
                [sizes[peer] if peer in receivers else 0 for peer in range(self.size)],
            )
            for outgoing, receivers, incoming, senders in (
                (flat[:start], below, from_above, above),
                (flat[stop:], above, from_below, below),
            )
        ]

        def add() -> None:
            add_up(
                own, received.view(self.size - 1, len(own)).unbind(), own if out is None else out
            )
            self.scratch.give_back(received)

        return Transfer(works).then(add)

    def start_all_gather(self, tensors: Sequence[torch.Tensor], bounds: Sequence[int]) -> Transfer:
        return self._start_gather([cut(tensors, *chunk) for chunk in itertools.pairwise(bounds)])

    def start_gather_rows(self, rows: torch.Tensor) -> Transfer:
        return self._start_gather([[row] for row in rows])

    def start_gather_columns(self, own: torch.Tensor, columns: Sequence[torch.Tensor]) -> Transfer:
        parts = list(zip(*(each.unbind() for each in columns), strict=True))
        torch_private.copy_all(parts[self.rank], places(own, parts[self.rank]))
        return self._start_gather(parts)

    def _start_gather(self, parts: Parts) -> Transfer:
        if self.size == 1:
            return Transfer()
        large = [[p for p in own if p.nbytes >= self.OWN_MESSAGE_BYTES] for own in parts]
        small = [[p for p in own if 0 < p.nbytes < self.OWN_MESSAGE_BYTES] for own in parts]
        sizes = [sum(map(torch.numel, own)) for own in small]
        bundles = {
            rank: torch.cat(own) if rank == self.rank else own[0].new_empty(sizes[rank])
            for rank, own in enumerate(small)
            if own
        }
        for rank, bundle in bundles.items():
            large[rank].append(bundle)

        meter.count(sum(part.nbytes for part in large[self.rank]) * (self.size - 1))

        def unpack() -> None:
            for peer in bundles.keys() - {self.rank}:
                torch_private.copy_all(small[peer], places(bundles[peer], small[peer]))

        return Transfer(self._exchange(large)).then(unpack)

    def _exchange(self, messages: Parts) -> list[Any]:
        """Start to copy `messages[r]` from rank r to the others."""
        sends = [(message, peer) for peer in self._peers() for message in messages[self.rank]]
        receives = [(message, peer) for peer in self._peers() for message in messages[peer]]
        with communicating("exchanging tensors"):
            return self._start_exchange(sends, receives)

    def _start_exchange(
        self, sends: Sequence[Addressed], receives: Sequence[Addressed]
    ) -> list[Any]:
        works = [self._irecv(tensor, peer) for tensor, peer in receives]
        return works + [self._isend(tensor, peer) for tensor, peer in sends]

    def _isend(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> _PairedWork:
        return _PairedWork(super()._isend(tensor, peer, tag), self.handle)

    def _irecv(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> _PairedWork:
        return _PairedWork(super()._irecv(tensor, peer, tag), self.handle)


class _PairedWork(NamedTuple):
    """By itself, a send or a receive keeps the timeout with which its group was made."""

    work: Any
    handle: dist.ProcessGroup

    def is_completed(self) -> bool:
        return bool(self.work.is_completed())

    def wait(self) -> None:
        self.work.wait(torch_private.gloo_timeout(self.handle))


@contextlib.contextmanager
def threads_without_preemption() -> Iterator[None]:
    """Threads that start inside inherit Linux's batch policy, so they pre-empt none as they wake.

    gloo's socket thread spins on a lock that a sender holds. Where ranks fill the cores, it has
    often just taken that sender's core.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            if hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def add_up(first: torch.Tensor, others: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    """Half-precision terms are rounded once, at the end."""
    running = out
    if len(others) > 1 and first.dtype.itemsize == 2:
        first = running = first.float()
    for other in others[:-1]:
        first = torch.add(first, other, out=running)
    torch.add(first, others[-1], out=out)

"""Collectives for CPU ranks on several hosts, in which a chunk crosses each link only once.

On every other host, one rank is the *relay* for a chunk's owner. In a reduce-scatter it adds up its
host's terms and sends the owner their sum. In an all-gather it hands the owner's chunk on to its
host's ranks. So of n bytes among H hosts, a host sends n(H − 1)/H, which is less than in a ring.
"""

from __future__ import annotations

import collections
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from metaopt.comm.backends.gloo import GlooGroup, Parts, add_up
from metaopt.comm.faults import communicating
from metaopt.comm.group import Group, Transfer


class RelayGroup(GlooGroup):
    """A thread takes its collectives in turn, so a relay does its part while its rank computes.

    It serves hosts of one rank too. gloo sends only once the receiver has said that it is ready,
    and here a rank says so before its own data fills the link. So both directions are busy at once.

    Args:
        group: One in which all pairs of ranks are connected already.
        hosts: That of each of the group's ranks.
    """

    def __init__(self, group: Group, hosts: Sequence[str]) -> None:
        super().__init__(group.ranks, group.rank, group.device, group.handle)
        on_host = collections.defaultdict(list)
        for rank, host in enumerate(hosts):
            on_host[host].append(rank)
        places = {rank: place for ranks in on_host.values() for place, rank in enumerate(ranks)}
        here = on_host.pop(hosts[self.rank])
        self._neighbours = [rank for rank in here if rank != self.rank]
        self._relay_of = [here[places[owner] % len(here)] for owner in range(self.size)]
        """On this host. An owner that is here is its own relay."""
        self._own_relays = [ranks[places[self.rank] % len(ranks)] for ranks in on_host.values()]
        self._served = [owner for owner in self._peers() if self._relay_of[owner] == self.rank]

        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        weakref.finalize(self, self._tasks.put, None)
        threading.Thread(
            target=_work, args=[self._tasks], name="metaopt-relay", daemon=True
        ).start()

    def start_reduce_scatter(
        self, flat: torch.Tensor, bounds: Sequence[int], out: torch.Tensor | None = None
    ) -> Transfer:
        self._count(flat.nbytes)
        chunks = [flat[start:stop] for start, stop in itertools.pairwise(bounds)]

        def receive(owner: int, senders: Sequence[int]) -> tuple[list[torch.Tensor], list[Any]]:
            terms = [torch.empty_like(chunks[owner]) for _ in senders]
            pairs = zip(terms, senders, strict=True)
            return terms, [
                w for term, sender in pairs for w in self._receive([term], sender, owner)
            ]

        def run() -> None:
            inboxes = {owner: receive(owner, self._neighbours) for owner in self._served}
            own_terms, works = receive(self.rank, self._neighbours + self._own_relays)
            for owner, relay in enumerate(self._relay_of):
                if relay != self.rank:
                    works += self._send([chunks[owner]], [relay], owner)
            for owner, (terms, arrivals) in inboxes.items():
                _wait(arrivals)
                if terms:
                    add_up(chunks[owner], terms, out=terms[0])
                works += self._send(terms[:1] or [chunks[owner]], [owner], owner)
            _wait(works)
            add_up(chunks[self.rank], own_terms, chunks[self.rank] if out is None else out)

        return Transfer([self._queue(run)])

    def _exchange(self, messages: Parts) -> list[Any]:
        """Only what is handed on waits its turn, so the link never idles between two gathers."""
        tags = range(self.size, 2 * self.size)
        with communicating("exchanging tensors"):
            arrivals = {
                owner: self._receive(
                    messages[owner], owner if relay == self.rank else relay, tags[owner]
                )
                for owner, relay in enumerate(self._relay_of)
                if owner != self.rank
            }
            receivers = self._own_relays + self._neighbours
            works = self._send(messages[self.rank], receivers, tags[self.rank])

        def run() -> None:
            for owner in self._served:
                _wait(arrivals.pop(owner))
                works.extend(self._send(messages[owner], self._neighbours, tags[owner]))
            _wait(itertools.chain(works, *arrivals.values()))

        return [self._queue(run)]

    # A tag names a chunk's owner, in a reduce-scatter or in a gather. Other sends have tag 0.

    def _send(self, parts: Sequence[torch.Tensor], peers: Sequence[int], tag: int) -> list[Any]:
        return [self._isend(part, peer, 1 + tag) for peer in peers for part in parts if len(part)]

    def _receive(self, parts: Sequence[torch.Tensor], peer: int, tag: int) -> list[Any]:
        return [self._irecv(part, peer, 1 + tag) for part in parts if len(part)]

    def _queue(self, run: Callable[[], None]) -> _Task:
        self._tasks.put(task := _Task(run))
        return task


class _Task:
    """Answers as torch's `Work` does."""

    def __init__(self, run: Callable[[], None]) -> None:
        self._run: Callable[[], None] | None = run
        self._error: Exception | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        try:
            assert self._run is not None
            self._run()
        except Exception as error:
            self._error = error
        self._run = None  # It holds the buffers and the group.
        self._unfinished.release()

    def is_completed(self) -> bool:
        return not self._unfinished.locked()

    def wait(self) -> None:
        with self._unfinished:
            if self._error is not None:
                raise self._error


def _work(tasks: queue.SimpleQueue[_Task | None]) -> None:
    with torch.inference_mode():  # The caller may have been in that mode.
        for task in iter(tasks.get, None):
            task.run()


def _wait(works: Iterable[Any]) -> None:
    for work in works:
        work.wait()

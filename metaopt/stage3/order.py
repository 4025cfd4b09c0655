"""Brings the ranks' gathers and reductions into one order, whatever code each of them runs.

Before a gather, the ranks *vote*: one small all-reduce finds the most urgent of their requests.
All take part in that one, and those that asked for another vote again. So ranks may skip blocks,
or run them in other orders, and a rank that has finished serves the others until they have too.

A vote blocks the host. Once a pass has twice gone the same way on all ranks, they vote only as
it opens, and then replay its recorded steps, with the next gather always under way. A rank that
does not need a step still takes part in it. One that needs a step which is not recorded first runs
those that are left, and then calls a vote.
"""

from __future__ import annotations

import collections
import enum
import zlib
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

from metaopt.comm.deadlock import expecting_all
from metaopt.comm.group import Group
from metaopt.errors import ClusterError

T = TypeVar("T")

_WAITS = (
    "needs sharded weights, which takes all ranks. At stage 3, give all ranks as many batches, in "
    "evaluation too, and read weights on all of them or inside metaopt.gathered(model)."
)


class Request(enum.IntEnum):
    """From the most urgent to the least. Gathers come before all, and are numbered from 0."""

    SEND = -1
    END_OF_FORWARD = -2
    END_OF_METHOD = -3
    END_OF_BACKWARD = -4
    START_OF_BACKWARD = -5
    END_OF_MICRO_BATCH = -6


class Buckets(Protocol):
    """The gradients that are to leave in one backward pass, in a fixed order."""

    def count_ready(self) -> int: ...

    def send_next(self, count: int) -> None: ...


class _Prefetch(NamedTuple, Generic[T]):
    number: int
    finish: Callable[[], T]


class CollectiveOrder(Generic[T]):
    """Every method is collective in that it may wait for the other ranks to call any of them.

    Args:
        group: One on which nothing else is sent.
        start: Starts the gather of that number, and returns the call that waits for its result.
        prefetches: Whether to start a recorded gather while the one before it is in use.
    """

    def __init__(
        self, group: Group, start: Callable[[int], Callable[[], T]], prefetches: bool
    ) -> None:
        self.kind: int | None = None
        """Tells the open pass from others that start with the same request."""
        self.buckets: Buckets | None = None
        self.gathers = 0
        """How many this rank has asked for."""
        self._group, self._start, self._prefetches = group, start, prefetches
        self._edits: dict[str, int] = {}
        """A digest of what each parameter has been through since the last vote."""
        self._records: dict[tuple[int, int], tuple[list[int], bool]] = {}
        """The steps of each pass that came after its first, and whether they came twice."""
        self._is_outdated = False
        """Whether this rank has strayed from a record since the last vote."""
        self._prefetch: _Prefetch[T] | None = None
        self._close()

    def _close(self) -> None:
        self.kind = self.buckets = None
        self._key: tuple[int, int] | None = None
        self._recording: list[int] | None = None
        self._replay: collections.deque[int] | None = None

    def open(self, kind: int) -> None:
        """Start a pass. It sends nothing before its first request."""
        if self.kind is not None:
            self.close(Request.END_OF_FORWARD)
        self.kind = kind

    def close(self, end: Request) -> None:
        """End the pass. After a replayed forward pass, no rank waits for the others."""
        has_replayed = self._replay is not None
        try:
            self._run_the_rest()
            if end is not Request.END_OF_FORWARD or (self._key and not has_replayed):
                self.request(end)
            if self._key and self._recording is not None:
                earlier, _ = self._records.get(self._key, (None, False))
                self._records[self._key] = self._recording, self._recording == earlier
        finally:
            self._close()

    def abandon(self) -> None:
        """End the pass on this rank alone, since the job can't go on."""
        self._close()

    def note_edit(self, name: str, fact: int = 0) -> None:
        """Shares that don't have the same edits behind them must not be put together."""
        self._edits[name] = zlib.crc32(str(fact).encode(), self._edits.get(name, 0))

    def gather(self, number: int) -> T:
        self.gathers += 1
        if self._replay is not None and number in self._replay:
            while (step := self._replay[0]) != number:
                self._is_outdated |= step != Request.SEND
                self._run_next()
            return self._run_next()  # type: ignore[return-value]
        self._is_outdated |= self._replay is not None
        self._run_the_rest()
        return self.request(number)  # type: ignore[return-value]

    def send_recorded(self) -> None:
        """Send the buckets that are ready, if the record says that it is their turn."""
        while self._replay and self._replay[0] == Request.SEND:
            if self.buckets is None or not self.buckets.count_ready():
                return
            self._run_next()

    def send_ready(self) -> None:
        """Call it where all ranks are likely to, since with no record they have to vote."""
        if self.buckets is not None and self._replay is None:
            self.request(Request.SEND)

    def request(self, request: int) -> T | None:
        """Take part in more urgent requests until it is this one's turn."""
        opens = self.kind is not None and self._key is None
        if self.kind is not None and opens:
            self._key = self.kind, request
        while True:
            chosen, is_unanimous, ready = self._vote(request, self._key if opens else None)
            if ready and self.buckets is not None:
                self.buckets.send_next(ready)
            if self._recording is not None:
                self._recording += [Request.SEND] * ready + [chosen] * (chosen >= 0)
            finish = self._start(chosen) if chosen >= 0 else lambda: None
            if opens and is_unanimous:
                self._follow_or_record(chosen)
            result, opens = finish(), False
            if chosen == request:
                return result

    def _vote(self, request: int, key: tuple[int, int] | None) -> tuple[int, bool, int]:
        """The most urgent request, whether all made it alike, and how many buckets are to leave."""
        kind, facts, self._edits = -1 if key is None else key[0], self._edits, {}
        edits = zlib.crc32(repr(sorted(facts.items())).encode())
        ready = self.buckets.count_ready() if self.buckets else 0
        own = [request, kind, edits, -request, -kind, -edits, ready, self._is_outdated]
        with expecting_all(self._group, _WAITS):
            *votes, ready, is_outdated = self._group.largest(own)
        requests, kinds, edited = (a == -b for a, b in zip(votes[:3], votes[3:], strict=True))
        self._is_outdated = False
        if is_outdated or not (requests and kinds):
            self._records, self._recording = {}, None
        if not edited:
            self._records = {}
            self._close()
            everyones = self._group.gather_objects(facts)
            name = min(
                n for each in everyones for n in each if len({e.get(n) for e in everyones}) > 1
            )
            raise ClusterError(
                f"The ranks differ in the values of {name}, so its shares don't belong together. "
                "Make the same change on every rank, at the same point. A module must not change "
                "its weight from its input."
            )
        return votes[0], requests and kinds, ready

    def _follow_or_record(self, first: int) -> None:
        assert self._key is not None
        steps, is_regular = self._records.get(self._key, ([], False))
        if is_regular:
            self._replay = collections.deque(steps)
            self._start_next(after=first)
        else:
            self._recording = []

    def _run_next(self) -> T | None:
        assert self._replay is not None
        if (step := self._replay.popleft()) == Request.SEND:
            assert self.buckets is not None
            self.buckets.send_next(1)
            return None
        finish = self._prefetch.finish if self._prefetch else self._start(step)
        self._start_next(after=step)
        return finish()

    def _start_next(self, after: int) -> None:
        number = next((step for step in self._replay or () if step >= 0), after)
        is_wanted = self._prefetches and number != after and number >= 0
        self._prefetch = _Prefetch(number, self._start(number)) if is_wanted else None

    def _run_the_rest(self) -> None:
        while self._replay:
            self._is_outdated |= self._replay[0] != Request.SEND
            self._run_next()
        self._replay = None

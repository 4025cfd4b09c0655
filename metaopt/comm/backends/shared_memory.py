"""Collectives through shared memory, for CPU ranks on one Linux host.

Over loopback the kernel copies every byte twice, on the cores that should be training. Here ranks
read a message in place, from its sender's shared memory buffer. Its offset travels through gloo, so
a rank that dies or freezes is noticed as in any other collective.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from metaopt import torch_private
from metaopt.comm.backends.gloo import GlooGroup, Parts, add_up
from metaopt.comm.backends.shm_buffer import (
    LEAST_BYTES,
    SharedBuffer,
    SharedScratch,
    create_file,
)
from metaopt.comm.group import Group, Transfer, places
from metaopt.comm.meter import meter

SWITCH = "METAOPT_SHARED_MEMORY"

Read = Callable[[Sequence[int]], None]
"""Takes in a round's messages, given the start of each in its sender's shared buffer."""


def with_shared_memory(group: Group) -> Group:
    """Collective. Switch `group`, whose ranks are on one host, over if all of them can."""
    with contextlib.ExitStack() as stack:
        address = buffers = None
        if hasattr(os, "memfd_create") and os.environ.get(SWITCH) != "0":
            with contextlib.suppress(OSError):
                address = create_file(stack)
        addresses = group.gather_objects(address)
        if all(addresses):
            with contextlib.suppress(OSError, ValueError):
                buffers = [SharedBuffer(*each) for each in addresses]
        if not group.largest([buffers is None])[0] and buffers:
            return SharedGroup(group, buffers)
    return group


class SharedGroup(GlooGroup):
    """A buffer from `scratch` is sent without a copy, so a slower rank may read it after `wait` has
    returned here. Leave what was sent unchanged until a later collective has ended, or drop it.
    """

    overlaps = False
    scratch: SharedScratch

    def __init__(self, group: Group, buffers: Sequence[SharedBuffer]) -> None:
        super().__init__(group.ranks, group.rank, group.device, group.handle)
        self._buffers = buffers
        self.scratch = SharedScratch(buffers[self.rank], [buffers[p] for p in self._peers()])
        self._rounds = 0
        self._unread: set[int] = set()
        """The rounds in which this rank has yet to read the others' messages."""

    def reduces_in_two_phases(self, dtype: torch.dtype) -> bool:
        return True

    def start_reduce_scatter(
        self, flat: torch.Tensor, bounds: Sequence[int], out: torch.Tensor | None = None
    ) -> Transfer:
        if flat.nbytes < LEAST_BYTES:
            return super().start_reduce_scatter(flat, bounds, out)
        first, last = bounds[self.rank], bounds[self.rank + 1]
        own = flat[first:last]
        if (start := self._expose(flat)) is None:
            copy, start = self._new_message(len(flat), flat.dtype)
            copy[:first], copy[last:] = flat[:first], flat[last:]

        def read(starts: Sequence[int]) -> None:
            chunks = [
                self._buffers[p].read(starts[p] + first * flat.itemsize, len(own), flat.dtype)
                for p in self._peers()
            ]
            add_up(own, chunks, own if out is None else out)

        self._count(flat.nbytes)
        return self._announce(start, read)

    def _start_gather(self, parts: Parts) -> Transfer:
        if sum(part.nbytes for part in itertools.chain(*parts)) < LEAST_BYTES:
            return super()._start_gather(parts)
        return self._announce(*self._offer(parts))

    def _offer(self, parts: Parts) -> tuple[int, Read]:
        """For an all-gather: the start of this rank's message, and how to read the others'."""
        own, dtype = parts[self.rank], next(itertools.chain(*parts)).dtype
        sizes = [sum(map(torch.numel, each)) for each in parts]
        if len(own) != 1 or (start := self._expose(own[0])) is None:
            copy, start = self._new_message(sizes[self.rank], dtype)
            torch_private.copy_all(places(copy, own), own)

        def read(starts: Sequence[int]) -> None:
            for peer in self._peers():
                message = self._buffers[peer].read(starts[peer], sizes[peer], dtype)
                torch_private.copy_all(parts[peer], places(message, parts[peer]))

        meter.count(sizes[self.rank] * dtype.itemsize * (self.size - 1))
        return start, read

    def _expose(self, message: torch.Tensor) -> int | None:
        return self.scratch.expose(message, self._rounds)

    def _new_message(self, size: int, dtype: torch.dtype) -> tuple[torch.Tensor, int]:
        message = self.scratch.take_shared(size, dtype)
        return message, self._expose(message) or 0  # An empty one has no offset.

    def _announce(self, start: int, read: Read) -> Transfer:
        """Collective."""
        starts = torch.full((self.size, 1), start, dtype=torch.long, device="cpu")
        finish, works = self._open_round(read), self._swap_rows(starts, tag=1)
        self._buffers[self.rank].announced[0] = self._rounds
        announcement = _Announcement(works, self._buffers, self._rounds)
        return Transfer([announcement]).then(lambda: finish(starts.view(-1).tolist()))

    def _open_round(self, read: Read) -> Read:
        """What is returned reads, and then tells the others that they may reuse the memory."""
        number, self._rounds = self._rounds, self._rounds + 1
        self._unread.add(number)

        def finish(starts: Sequence[int]) -> None:
            read(starts)
            self._unread.remove(number)
            self._buffers[self.rank].first_unread[0] = min(self._unread, default=self._rounds)

        return finish


class _Announcement(NamedTuple):
    """Answers as torch's `Work` does. Paired sends can't say whether they have arrived."""

    works: Sequence[Any]
    buffers: Sequence[SharedBuffer]
    rounds: int

    def is_completed(self) -> bool:
        return all(buffer.announced[0] >= self.rounds for buffer in self.buffers)

    def wait(self) -> None:
        for work in self.works:
            work.wait()

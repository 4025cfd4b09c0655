"""Collectives through shared memory, for CPU ranks on one Linux host.

Over loopback the kernel copies every byte twice, on the cores that should be training. Here a rank
copies a message into its outbox, and the others read it there. They hear of it through gloo, so a
rank that dies or freezes is noticed as in any other collective.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
from collections.abc import Callable, Sequence

import torch

from metaopt import torch_private
from metaopt.comm.group import GlooGroup, Group, Parts, Transfer, add_up, places
from metaopt.comm.meter import meter

SWITCH = "METAOPT_SHARED_MEMORY"
LEAST_BYTES = 1 << 18
"""A smaller message gains nothing."""

_ALIGNMENT = 4096


def with_shared_memory(group: Group) -> Group:
    """Collective. Switch `group`, whose ranks are on one host, over if all of them can."""
    with contextlib.ExitStack() as stack:
        address = outboxes = None
        if hasattr(os, "memfd_create") and os.environ.get(SWITCH) != "0":
            with contextlib.suppress(OSError):
                address = _create(stack)
        addresses = group.gather_objects(address)
        if all(addresses):
            with contextlib.suppress(OSError, ValueError):
                outboxes = [_attach(*each) for each in addresses]
        if not group.largest([outboxes is None])[0] and outboxes:
            return SharedGroup(group, outboxes)
    return group


def _create(stack: contextlib.ExitStack) -> tuple[str, str]:
    """A file with no name in any folder: it has no quota, and goes when its last user does."""
    name = f"metaopt-{os.urandom(8).hex()}"
    descriptor = os.memfd_create(name)
    stack.callback(os.close, descriptor)
    # Only the pages that are written take memory.
    os.ftruncate(descriptor, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return f"/proc/{os.getpid()}/fd/{descriptor}", name


def _attach(path: str, name: str) -> torch.Tensor:
    if name not in os.readlink(path):  # In another container, that number is another process.
        raise OSError(path)
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


class SharedGroup(GlooGroup):
    def __init__(self, group: Group, outboxes: Sequence[torch.Tensor]) -> None:
        super().__init__(group.ranks, group.rank, group.device, group.handle)
        self._plain = group  # Its process group lives as long as it does.
        self._outboxes = outboxes
        self._posted = 0
        self._unread: set[int] = set()
        """The rounds in which this rank has yet to read the others' messages."""
        self._taken: dict[int, range] = {}
        """This rank's messages that another may still read, by round."""

    def reduces_in_two_phases(self, dtype: torch.dtype) -> bool:
        return True

    def start_reduce_scatter(
        self, flat: torch.Tensor, bounds: Sequence[int], out: torch.Tensor | None = None
    ) -> Transfer:
        if flat.nbytes < LEAST_BYTES:
            return super().start_reduce_scatter(flat, bounds, out)
        start, stop = bounds[self.rank], bounds[self.rank + 1]
        own = flat[start:stop]

        def read(messages: dict[int, torch.Tensor]) -> None:
            # A message lacks its sender's own chunk.
            gaps = {p: bounds[p + 1] - bounds[p] if p < self.rank else 0 for p in messages}
            chunks = [messages[p][start - gap : stop - gap] for p, gap in gaps.items()]
            add_up(own, chunks, own if out is None else out)

        self._count(flat.nbytes)
        return self._post([flat[:start], flat[stop:]], flat.dtype, read)

    def start_all_gather(self, parts: Parts, bounds: Sequence[int]) -> Transfer:
        if sum(part.nbytes for part in itertools.chain(*parts)) < LEAST_BYTES:
            return super().start_all_gather(parts, bounds)

        def read(messages: dict[int, torch.Tensor]) -> None:
            for peer, message in messages.items():
                torch_private.copy_all(parts[peer], places(message, parts[peer]))

        meter.count(sum(part.nbytes for part in parts[self.rank]) * (self.size - 1))
        return self._post(parts[self.rank], next(itertools.chain(*parts)).dtype, read)

    def _post(
        self,
        parts: Sequence[torch.Tensor],
        dtype: torch.dtype,
        read: Callable[[dict[int, torch.Tensor]], None],
    ) -> Transfer:
        """Collective. `wait` calls `read` with each peer's outbox, from its message on."""
        number, self._posted = self._posted, self._posted + 1
        self._unread.add(number)
        start = self._reserve(number, sum(part.nbytes for part in parts))
        torch_private.copy_all(places(self._outboxes[self.rank][start:].view(dtype), parts), parts)
        notices = torch.zeros(self.size, 2, dtype=torch.long, device="cpu")
        notices[self.rank] = notices.new_tensor([start, min(self._unread)])

        def finish() -> None:
            starts, oldest = notices.T.tolist()
            read({p: self._outboxes[p][starts[p] :].view(dtype) for p in self._peers()})
            self._unread.remove(number)
            needed = min(oldest[peer] for peer in self._peers())
            self._taken = {n: span for n, span in self._taken.items() if n >= needed}

        return Transfer([self._start(torch.distributed.all_reduce, notices)]).then(finish)

    def _reserve(self, number: int, size: int) -> int:
        """The first gap that will do, so that few pages are ever used."""
        start, size = 0, -(-size // _ALIGNMENT) * _ALIGNMENT
        for span in sorted(self._taken.values(), key=lambda span: span.start):
            if start + size <= span.start:
                break
            start = max(start, span.stop)
        self._taken[number] = range(start, start + size)
        return start

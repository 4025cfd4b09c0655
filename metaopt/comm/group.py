"""A set of ranks, and the collectives among them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from metaopt import torch_private
from metaopt.cluster.faults import communicating
from metaopt.comm.meter import meter, span
from metaopt.comm.scratch import Scratch

Parts = Sequence[Sequence[torch.Tensor]]


class Transfer:
    """A collective under way."""

    def __init__(self, works: Sequence[Any] = ()) -> None:
        self._works = works
        self._follow_ups: list[Callable[[], object]] = []

    def then(self, follow_up: Callable[[], object]) -> Transfer:
        """Have `wait` call `follow_up`, after those given earlier."""
        self._follow_ups.append(follow_up)
        return self

    def has_arrived(self) -> bool:
        """Whether `wait` would return without waiting for another rank."""
        return all(work.is_completed() for work in self._works)

    def wait(self) -> None:
        """Call it once. Only then is the result in place."""
        start = time.perf_counter()
        with communicating("exchanging tensors"), span("wait"):
            for work in self._works:
                work.wait()
        meter.seconds_waiting += time.perf_counter() - start
        for follow_up in self._follow_ups:
            follow_up()


class Group:
    """Uses the backend's own collectives, which is the fast way on NCCL.

    Every method is collective. `rank` counts within the group, and `ranks` are the job's numbers
    for its members. A group of one rank has no process group and sends nothing.
    """

    overlaps = True
    """Whether its messages travel while the ranks compute."""

    def __init__(
        self,
        ranks: Sequence[int],
        rank: int,
        device: torch.device,
        handle: dist.ProcessGroup | None,
    ) -> None:
        self.device = device
        self.ranks = tuple(ranks)
        self.rank = rank
        self.size = len(ranks)
        self.scratch = Scratch()
        self.handle: Any = handle

    def reduces_in_two_phases(self, dtype: torch.dtype) -> bool:
        """Whether a reduce-scatter and then an all-gather do better than `all_reduce`."""
        return False

    def all_reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        """Reduce in place, and return the tensor."""
        self.start_all_reduce(tensor, op).wait()
        return tensor

    def start_all_reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> Transfer:
        if self.size == 1:
            return Transfer()
        self._count(2 * tensor.nbytes)
        return Transfer([self._start(dist.all_reduce, tensor, op)])

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Copy the first rank's tensor to the others."""
        if self.size > 1:
            self._count(tensor.nbytes)
            Transfer([self._start(dist.broadcast, tensor, self.ranks[0])]).wait()

    def gather_objects(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values = [None] * self.size
        with communicating("comparing notes"):
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """The largest that any rank has in each place."""
        own = torch.tensor(numbers, dtype=torch.long, device="cpu")
        return self.all_reduce(own, dist.ReduceOp.MAX).tolist()

    def start_reduce_scatter(
        self, flat: torch.Tensor, bounds: Sequence[int], out: torch.Tensor | None = None
    ) -> Transfer:
        """Sum `flat[bounds[r]:bounds[r + 1]]` over 2+ ranks, into `out` or in place on r."""
        self._count(flat.nbytes)
        chunks = _chunks(flat, bounds)
        out = chunks[self.rank] if out is None else out
        if _even(chunks):
            return Transfer([self._start(torch_private.reduce_scatter_single, out, flat)])
        return Transfer([self._start(dist.reduce_scatter, out, chunks)])

    def start_all_gather(self, parts: Parts, bounds: Sequence[int]) -> Transfer:
        """Copy the flat tensors `parts[r]`, all of one dtype, from rank r to the other ranks.

        `bounds` give each rank's parts room in one buffer.
        """
        if self.size == 1:
            return Transfer()
        flat = next(itertools.chain(*parts)).new_empty(bounds[-1])
        self._count(flat.nbytes)
        chunks = _chunks(flat, bounds)
        torch_private.copy_all(places(chunks[self.rank], parts[self.rank]), parts[self.rank])
        if _even(chunks):
            work = self._start(torch_private.all_gather_single, flat, chunks[self.rank])
        else:
            work = self._start(dist.all_gather, chunks, chunks[self.rank])

        def unpack() -> None:
            for peer in self._peers():
                torch_private.copy_all(parts[peer], places(chunks[peer], parts[peer]))

        return Transfer([work]).then(unpack)

    def gather_rows(self, rows: torch.Tensor, barrier: Callable[[], None] | None = None) -> None:
        """Copy `rows[r]` from rank r to the other ranks, in place.

        `barrier` is called first. It returns on no rank before all have called it.
        """
        if barrier is not None:
            barrier()
        self.start_gather_rows(rows).wait()

    def start_gather_rows(self, rows: torch.Tensor) -> Transfer:
        if self.size == 1:
            return Transfer()
        self._count(rows.nbytes)
        gather = torch_private.all_gather_single
        return Transfer([self._start(gather, rows.view(-1), rows[self.rank])])

    def _count(self, size: int) -> None:
        """Of `size` bytes, a rank sends all but its own share."""
        meter.count(size * (self.size - 1) / self.size)

    def _start(self, collective: Callable[..., Any], *args: Any) -> Any:
        with communicating("exchanging tensors"):
            return collective(*args, group=self.handle, async_op=True)

    def _peers(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.rank]


class GlooGroup(Group):
    """gloo's reduce-scatter and all-gather send twice what is needed, or copy it. These don't."""

    OWN_MESSAGE_BYTES = 128 * 1024
    """From this size on, a message of its own is cheaper for a tensor than two copies."""

    def reduces_in_two_phases(self, dtype: torch.dtype) -> bool:
        return dtype.itemsize == 2  # gloo would round at every hop.

    def largest(self, numbers: Sequence[int]) -> list[int]:
        if not 1 < self.size <= 8:
            return super().largest(numbers)
        # Paired sends take one hop, and no turn of a worker thread that a transfer may be holding.
        rows = torch.tensor([numbers] * self.size, dtype=torch.long, device="cpu")
        self._count(rows.nbytes)
        with communicating("comparing notes"):
            works = [dist.irecv(rows[p], group=self.handle, group_src=p) for p in self._peers()]
            works += [
                dist.isend(rows[self.rank], group=self.handle, group_dst=p) for p in self._peers()
            ]
        Transfer(works).wait()
        return rows.amax(0).tolist()

    def start_reduce_scatter(
        self, flat: torch.Tensor, bounds: Sequence[int], out: torch.Tensor | None = None
    ) -> Transfer:
        self._count(flat.nbytes)
        sizes = [stop - start for start, stop in itertools.pairwise(bounds)]
        start, stop = bounds[self.rank], bounds[self.rank + 1]
        own = flat[start:stop]
        inbox = self.scratch.take((self.size - 1) * len(own), flat.dtype, flat.device)

        # Once to the ranks below and once to those above, since a single all-to-all would also
        # copy our own chunk. Paired sends would not, but can't say whether they have arrived.
        below, above = range(self.rank), range(self.rank + 1, self.size)
        from_below, from_above = inbox.split([len(below) * len(own), len(above) * len(own)])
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
            add_up(own, inbox.view(self.size - 1, len(own)).unbind(), own if out is None else out)
            self.scratch.give_back(inbox)

        return Transfer(works).then(add)

    def start_all_gather(self, parts: Parts, bounds: Sequence[int]) -> Transfer:
        if self.size == 1:
            return Transfer()
        large = [[p for p in own if p.nbytes >= self.OWN_MESSAGE_BYTES] for own in parts]
        small = [[p for p in own if 0 < p.nbytes < self.OWN_MESSAGE_BYTES] for own in parts]
        bundles = {
            rank: torch.cat(own) if rank == self.rank else own[0].new_empty(sum(map(len, own)))
            for rank, own in enumerate(small)
            if own
        }
        for rank, bundle in bundles.items():
            large[rank].append(bundle)

        meter.count(sum(part.nbytes for part in large[self.rank]) * (self.size - 1))
        works = []
        with communicating("exchanging tensors"):
            for peer in self._peers():
                works += [dist.irecv(p, group=self.handle, group_src=peer) for p in large[peer]]
            for peer in self._peers():
                works += [
                    dist.isend(p, group=self.handle, group_dst=peer) for p in large[self.rank]
                ]

        def unpack() -> None:
            for peer in bundles.keys() - {self.rank}:
                torch_private.copy_all(small[peer], places(bundles[peer], small[peer]))

        return Transfer(works).then(unpack)

    def start_gather_rows(self, rows: torch.Tensor) -> Transfer:
        return self.start_all_gather([[row] for row in rows], bounds=())


def add_up(first: torch.Tensor, others: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    """Half-precision terms are rounded once, at the end."""
    running = out
    if len(others) > 1 and first.dtype.itemsize == 2:
        first = running = first.float()
    for other in others[:-1]:
        first = torch.add(first, other, out=running)
    torch.add(first, others[-1], out=out)


def _chunks(flat: torch.Tensor, bounds: Sequence[int]) -> list[torch.Tensor]:
    return [flat[start:stop] for start, stop in itertools.pairwise(bounds)]


def _even(chunks: Sequence[torch.Tensor]) -> bool:
    return len({len(chunk) for chunk in chunks}) == 1


def places(buffer: torch.Tensor, parts: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Room for each of `parts`, one after the other, from the start of `buffer`."""
    sizes = [len(part) for part in parts]
    return buffer[: sum(sizes)].split(sizes) if sizes else []

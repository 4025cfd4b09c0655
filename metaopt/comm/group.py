"""A set of ranks, and the collectives among them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from metaopt import compat, torch_private
from metaopt.comm.faults import communicating
from metaopt.comm.layout import chunks, cut, is_even
from metaopt.comm.meter import Waiting, meter, span
from metaopt.comm.scratch import Scratch

Addressed = tuple[torch.Tensor, int]
"""A tensor, and the rank of the group that it goes to or comes from."""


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
        if self._works:
            with communicating("exchanging tensors"), span("wait"), Waiting():
                for work in self._works:
                    work.wait()
        for follow_up in self._follow_ups:
            follow_up()


class Group:
    """Some of the job's ranks, and the collectives among them.

    Every method is collective. `rank` counts within the group, and `ranks` are the job's numbers
    for its members. A group of one rank has no process group and sends nothing.
    """

    overlaps = True
    """Whether its messages travel while the ranks compute."""
    has_real_peers = True
    """In a rehearsal it has none, so a sum that compares the ranks has only this rank's term."""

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

    def alone(self) -> Group:
        """A group of this rank and no other."""
        return Group([self.ranks[self.rank]], 0, self.device, None)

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

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> None:
        """Copy one rank's tensor to the others."""
        if self.size > 1:
            self._count(tensor.nbytes)
            Transfer([self._start(dist.broadcast, tensor, self.ranks[source])]).wait()

    def start_send(self, tensor: torch.Tensor, peer: int) -> Transfer:
        """Only `peer` takes part, with `start_receive`. Messages arrive in the order of sending.

        On NCCL it can hold up all that this rank starts later, until it is received.
        """
        meter.count(tensor.nbytes)
        with communicating("sending a tensor"):
            return Transfer([self._isend(tensor, peer)])

    def start_receive(self, tensor: torch.Tensor, peer: int) -> Transfer:
        with communicating("receiving a tensor"):
            return Transfer([self._irecv(tensor, peer)])

    def exchange(self, sends: Sequence[Addressed], receives: Sequence[Addressed]) -> None:
        """Send and receive these `(tensor, peer)` pairs at once. Only the peers take part.

        Two ranks that send to each other must use this, since a send may block until it is
        received. The tensors are on one device, and each pair of ranks lists its own in one order.
        """
        meter.count(sum(tensor.nbytes for tensor, _ in sends))
        if sends or receives:
            with communicating("exchanging tensors"):
                works = self._start_exchange(sends, receives)
            Transfer(works).wait()

    def _start_exchange(
        self, sends: Sequence[Addressed], receives: Sequence[Addressed]
    ) -> list[Any]:
        operations = [
            dist.P2POp(operation, tensor, group=self.handle, group_peer=peer)
            for operation, pairs in ((dist.irecv, receives), (dist.isend, sends))
            for tensor, peer in pairs
        ]
        return dist.batch_isend_irecv(operations)

    def gather_objects(self, value: Any) -> list[Any]:
        """Each rank's Python object, in rank order."""
        if self.size == 1:
            return [value]
        values = [None] * self.size
        with communicating("exchanging Python objects"), Waiting():
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def gather_objects_on_first(self, value: Any) -> list[Any]:
        """Like `gather_objects`, but the ranks after the first get an empty list."""
        if self.size == 1:
            return [value]
        values = [None] * self.size if self.rank == 0 else None
        with communicating("exchanging Python objects"), Waiting():
            dist.gather_object(value, values, self.ranks[0], group=self.handle)
        return values or []

    def start_all_to_all(
        self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> tuple[torch.Tensor, Transfer]:
        """Send `sent[r]` rows to rank r, and get `received[r]` rows from it, both in rank order."""
        if self.size == 1:
            return rows.clone(), Transfer()
        out = rows.new_empty(sum(received), *rows.shape[1:])
        self._count(rows.nbytes)
        arguments = (out, rows.contiguous(), list(received), list(sent))
        return out, Transfer([self._start(dist.all_to_all_single, *arguments)])

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """The largest that any rank has in each place."""
        own = torch.tensor(numbers, dtype=torch.long, device="cpu")
        return self.all_reduce(own, dist.ReduceOp.MAX).tolist()

    def start_reduce_scatter(
        self, flat: torch.Tensor, bounds: Sequence[int], out: torch.Tensor | None = None
    ) -> Transfer:
        """Sum `flat[bounds[r]:bounds[r + 1]]` over 2+ ranks, into `out` or in place on r."""
        self._count(flat.nbytes)
        own = flat[bounds[self.rank] : bounds[self.rank + 1]]
        out = own if out is None else out
        if is_even(bounds):
            scatter = compat.reduce_scatter_single
            return Transfer([self._start(scatter, _real(out), _real(flat))])
        works = [
            self._start(dist.reduce, _real(flat[chunk]), self.ranks[owner])
            for owner, chunk in chunks(bounds)
        ]
        transfer = Transfer(works)
        return transfer.then(lambda: out.copy_(own)) if len(own) and out is not own else transfer

    def start_all_gather(self, tensors: Sequence[torch.Tensor], bounds: Sequence[int]) -> Transfer:
        """Of flat tensors laid end to end, copy `bounds[r]:bounds[r + 1]` from r to the others.

        They have one dtype. The bounds may reach beyond their end.
        """
        if self.size == 1:
            return Transfer()
        if len(tensors) == 1 and len(tensors[0]) == bounds[-1]:
            return self._start_gather_in_place(tensors[0], bounds)
        flat, start, stop = tensors[0].new_empty(bounds[-1]), *bounds[self.rank : self.rank + 2]
        own = cut(tensors, start, stop)
        torch_private.copy_all(places(flat[start:stop], own), own)
        transfer = self._start_gather_in_place(flat, bounds)
        return transfer.then(lambda: torch_private.copy_all(tensors, places(flat, tensors)))

    def _start_gather_in_place(self, flat: torch.Tensor, bounds: Sequence[int]) -> Transfer:
        if is_even(bounds):
            return self.start_gather_rows(flat.view(self.size, -1))
        self._count(flat.nbytes)
        return Transfer(
            [
                self._start(dist.broadcast, _real(flat[chunk]), self.ranks[owner])
                for owner, chunk in chunks(bounds)
            ]
        )

    def gather_rows(self, rows: torch.Tensor) -> None:
        """Copy `rows[r]` from rank r to the other ranks, in place."""
        self.start_gather_rows(rows).wait()

    def start_gather_columns(self, own: torch.Tensor, columns: Sequence[torch.Tensor]) -> Transfer:
        """Fill matrices with a row for each rank. `own` holds this rank's rows, end to end."""
        rows, widths = own.new_empty(self.size, len(own)), [each.shape[1] for each in columns]
        self._count(rows.nbytes)
        transfer = Transfer([self._start(compat.all_gather_single, rows.view(-1), own)])
        return transfer.then(lambda: torch.split_with_sizes_copy(rows, widths, 1, out=[*columns]))

    def start_gather_rows(self, rows: torch.Tensor) -> Transfer:
        if self.size == 1:
            return Transfer()
        self._count(rows.nbytes)
        gather = compat.all_gather_single
        return Transfer([self._start(gather, _real(rows.view(-1)), _real(rows[self.rank]))])

    def _count(self, size: int) -> None:
        """Of `size` bytes, a rank sends all but its own share."""
        meter.count(size * (self.size - 1) / self.size)

    def _start(self, collective: Callable[..., Any], *args: Any) -> Any:
        with communicating("exchanging tensors"):
            return collective(*args, group=self.handle, async_op=True)

    def _isend(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> Any:
        return dist.isend(tensor, None, self.handle, tag, group_dst=peer)

    def _irecv(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> Any:
        return dist.irecv(tensor, None, self.handle, tag, group_src=peer)

    def _peers(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.rank]


def _real(flat: torch.Tensor) -> torch.Tensor:
    """NCCL takes no complex numbers, and torch converts them only for some collectives."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def places(buffer: torch.Tensor, parts: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Room for each of `parts`, one after the other, from the start of `buffer`."""
    sizes = [part.numel() for part in parts]
    return buffer[: sum(sizes)].split(sizes) if sizes else []

"""Reduces a window's gradients over a replica in flat buckets, while backward still runs.

No fact that only one rank knows ever decides a collective:

- Buckets leave in index order, and those that backward did not complete leave when it ends.
- When the window closes, one small all-reduce shares the rest: the weight, which parameters were
  used, which buckets got more after they left, and whether anything went wrong.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from metaopt import torch_private
from metaopt.comm.agreement import agree
from metaopt.comm.group import Group, Transfer
from metaopt.comm.layout import Layout, flat_view, lay_out
from metaopt.comm.meter import span
from metaopt.parameters.master_weights import Halving
from metaopt.parameters.placement import is_scattered
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Parameters, Slot
from metaopt.reduce.base import Engine, Names, Update
from metaopt.reduce.bucket import Bucket, own_sums

FIRST_BUCKET_BYTES = 2**20
"""Small, so that the link is busy early in backward."""


class Compressor(Protocol):
    """Takes the place of the reduction, in the windows in which it is active."""

    def is_active(self) -> bool: ...

    def reduce(self, gradients: Mapping[Slot, torch.Tensor]) -> None:
        """Collective. Turn this rank's unscaled gradients into their mean over ranks, in place."""


class DataParallelEngine(Engine):
    kind = "data parallel"
    stage = 0
    keep_whole = False

    def __init__(
        self,
        parameters: Parameters,
        group: Group,
        halving: Halving,
        bucket_mb: float,
        wire: torch.dtype | None,
    ) -> None:
        super().__init__(parameters, group, halving)
        self.compressor: Compressor | None = None
        self.shard_group = group
        """The ranks among which a bucket is reduced first."""
        self._copies = Group(group.ranks[group.rank :][:1], 0, group.device, None)
        """The ranks with which it is reduced after that."""
        self._bucket_bytes = int(bucket_mb * 2**20)
        self._wire = wire
        self._unit = 1.0
        group.scratch.budget = 2 * self._bucket_bytes
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[Slot, Bucket] = {}
        # Buckets made in the middle of training stay home until all ranks are known to have them.
        self._agreed_buckets: list[Bucket] = []
        self._agreed_slots: list[Slot] = []
        self._suspects: set[Slot] = set()
        """Parameters whose values have come from outside since the ranks last compared."""
        self._due: collections.deque[Bucket] = collections.deque()
        self._awaited: dict[Bucket, set[Slot]] = {}
        """For each bucket that is due."""
        self._transfers: collections.deque[Transfer] = collections.deque()

    def refresh(self) -> None:
        super().refresh()
        self._suspects |= self.parameters.loaded

    def accept_layout(self) -> None:
        self._agreed_buckets, self._agreed_slots = list(self._buckets), list(self.parameters.slots)
        self._suspects = set()

    def layout(self) -> Names:
        return [[slot.name for slot in bucket.slots] for bucket in self._buckets]

    def accepts(self, layout: Names) -> bool:
        if self.stage:
            return super().accepts(layout)
        return sorted(itertools.chain(*layout)) == sorted(itertools.chain(*self.layout()))

    def _admit(self, slots: Sequence[Slot]) -> list[Shard]:
        buckets = self._make_buckets(slots[::-1])  # Backward meets them in roughly this order.
        self._buckets += buckets
        self._bucket_of |= {slot: bucket for bucket in buckets for slot in bucket.slots}
        self._suspects.update(slots)
        shards = (shard for bucket in buckets for shard in bucket.shards)
        return sorted(shards, key=lambda shard: shard.slot.index)

    def _make_buckets(self, slots: Sequence[Slot]) -> list[Bucket]:
        layouts = lay_out(
            [slot.parameter.numel() for slot in slots],
            [slot.parameter.dtype for slot in slots],
            bucket_bytes=self._bucket_bytes,
            ranks=self.shard_group.size,
            keep_whole=self.keep_whole,
            first_bytes=FIRST_BUCKET_BYTES if self.group.overlaps and not self.stage else None,
        )
        return [self._make_bucket(Bucket, layout, slots, self.stage) for layout in layouts]

    def _make_bucket(
        self, kind: type[Bucket], layout: Layout, slots: Sequence[Slot], stage: int
    ) -> Bucket:
        members = [slots[index] for index in layout.members]
        dtype = functools.reduce(torch.promote_types, map(self.halving.sum_dtype, members))
        stored = members[0].parameter.dtype
        wire = self._wire or (stored if members[0].name in self.halving.former_dtypes else None)
        return kind(
            layout, members, self.shard_group, stage, dtype, None if dtype.is_complex else wire
        )

    def _begin(self, weight: float, last: bool) -> None:
        # If some are still due, a backward that raised has left its round unfinished.
        if last and not self._due and not self._compresses():
            self._due.extend(self._agreed_buckets)
            if any(bucket.wire for bucket in self._due):
                load = weight + (self.weight if self.stage < 2 else 0.0)
                total = torch.tensor([load], dtype=torch.float64, device="cpu")
                self._unit = self.group.all_reduce(total).item() or 1.0
        self._awaited = {
            bucket: {slot for slot in bucket.slots if slot.trainable} for bucket in self._due
        }

    def _compresses(self) -> bool:
        return self.compressor is not None and self.compressor.is_active()

    def _add(self, gradients: dict[Slot, torch.Tensor], weight: float) -> None:
        self._collect()
        loads: dict[Bucket, dict[Slot, torch.Tensor]] = collections.defaultdict(dict)
        for slot, gradient in gradients.items():
            loads[self._bucket_of[slot]][slot] = gradient
        for bucket, load in loads.items():
            bucket.add(load, weight, self._unit if bucket in self._awaited else None)

    def _arrived(self, slot: Slot) -> None:
        if awaited := self._awaited.get(self._bucket_of[slot]):
            awaited.discard(slot)
            if not awaited:
                self._send_ready()

    def _send_ready(self) -> None:
        self._send_due(self._count_ready())

    def _send_due(self, count: int) -> None:
        for _ in range(count):
            bucket = self._due.popleft()
            if self._collecting is not None:
                self._take(bucket.slots, self._collecting)
            del self._awaited[bucket]
            self._send(bucket)

    def _count_ready(self) -> int:
        """How many of the buckets that are due may leave now."""
        return sum(1 for _ in itertools.takewhile(lambda b: not self._awaited[b], self._due))

    def _end(self) -> None:
        self._send_due(len(self._due))

    def _send(self, bucket: Bucket) -> None:
        self._collect()
        with span("send"):
            self._transfers.append(bucket.send(self._unit))

    def _collect(self) -> None:
        """Finish what has arrived, which frees its buffers.

        This must not wait for another rank, which may be inside a collective of the model's.
        """
        while self._transfers and self._transfers[0].has_arrived():
            self._transfers.popleft().wait()

    def _settle(self, leave: int = 0) -> None:
        """Wait for all but the newest `leave` transfers."""
        while len(self._transfers) > leave:
            self._transfers.popleft().wait()

    def _close(self, factor: float, update: Update) -> None:
        weight, used, unsent, needs_audit = self._report()
        if needs_audit:
            self._audit()
            weight, used, unsent, _ = self._report()
        self._used, self._unit = used, weight or 1.0
        self.items += weight
        if not weight:
            update(None)
            return

        buckets, factor = self._buckets_in_use(), factor / weight
        if self.compressor is not None and self._compresses():
            sums = {slot: local for b in buckets for slot, local in b.hold_back().items()}
            own = {slot: sums[slot] for slot in self.parameters.slots if slot in used}
            torch_private.multiply_all(list(own.values()), [factor * self.group.size] * len(own))
            self.compressor.reduce(own)
            factor = 1.0
        else:
            for bucket in unsent:
                self._send(bucket)
            self._settle()
            for bucket in buckets:
                self._settle(leave=1)
                self._transfers.append(bucket.complete(self._copies, weight))
            self._settle()
        gradients = {s: g for b in buckets for s, g in b.gradients().items() if s.slot in used}
        self._lend(gradients, [b.total for b in buckets if b.total is not None], factor, update)

    def _buckets_in_use(self) -> list[Bucket]:
        return [bucket for bucket in self._buckets if not self._used.isdisjoint(bucket.slots)]

    def _report(self) -> tuple[float, set[Slot], list[Bucket], bool]:
        """Collective. The weight, the used slots, the buckets to send, and whether to audit."""
        buckets, doubts = self._agreed_buckets, self._fault is not None or bool(self._suspects)
        weight, used, (needs_audit, *unsent) = self._tally(
            self._agreed_slots, [doubts, *(bucket.unsent is not None for bucket in buckets)]
        )
        return weight, used, list(itertools.compress(buckets, unsent)), needs_audit

    def _audit(self) -> None:
        """Collective. Raise on all ranks unless they are free of faults and hold the same model."""
        facts = self.parameters.describe()
        for slot in self.parameters.slots:
            if is_scattered(slot.parameter):  # The ranks have no values in common to compare.
                values = "new ones" if slot in self._suspects else "the old ones"
            else:
                values = f"checksum {_checksum(slot.parameter)}"
            facts[f"the values of {slot.name}"] = values
        agree(self.group, facts, self._fault)
        self.accept_layout()

    def _release(self) -> None:
        self._settle()
        for bucket in self._buckets:
            bucket.clear()

    def _sum_state(self) -> list[Any]:
        self._settle()  # Buckets may have left for a window that then did not close.
        return [bucket.state_dict() for bucket in self._buckets]

    def _load_sum_state(self, state: list[Any], layout: Names) -> None:
        if layout == self.layout():
            for bucket, saved in zip(self._buckets, state, strict=True):
                bucket.load_state_dict(saved)
            return
        slots = {slot.name: slot for slot in self.parameters.slots}
        for names, saved in zip(layout, state, strict=True):
            self._add(own_sums(saved, [slots[name] for name in names], self.group), 1.0)


def _checksum(tensor: torch.Tensor) -> int:
    """Of the bits, since a sum of floats depends on the number of threads."""
    return int(flat_view(tensor).view(torch.int16).sum()) if tensor.numel() else 0

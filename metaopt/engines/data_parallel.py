"""Reduces a window's gradients over a replica in flat buckets, while backward still runs.

No fact that only one rank knows ever decides a collective:

- Buckets leave in index order, and those that backward did not complete leave when it ends.
- When the window closes, one small all-reduce shares the rest: the weight, which parameters were
  used, which buckets got more after they left, and whether anything went wrong.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from metaopt.comm.agreement import agree
from metaopt.comm.group import Group, Transfer
from metaopt.comm.layout import flat_view, lay_out
from metaopt.engines.base import Engine, Update
from metaopt.engines.bucket import Bucket
from metaopt.engines.gradient import Gradient
from metaopt.engines.parameters import Parameters, Slot
from metaopt.engines.scattered import is_scattered
from metaopt.engines.shard import Shard


class _Report(NamedTuple):
    """What the ranks of a replica know together."""

    weight: float
    needs_audit: bool
    used: set[Slot]
    late: list[Bucket]


class DataParallelEngine(Engine):
    kind = "data parallel"
    stage = 0
    keep_whole = False

    def __init__(self, parameters: Parameters, group: Group, bucket_mb: float) -> None:
        super().__init__(parameters, group)
        self.shard_group = group
        """The ranks among which a bucket is reduced first."""
        self._bucket_bytes = int(bucket_mb * 2**20)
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
        self._transfers: collections.deque[Transfer] = collections.deque()

    def refresh(self) -> None:
        super().refresh()
        self._suspects |= self.parameters.loaded

    def accept_layout(self) -> None:
        self._agreed_buckets, self._agreed_slots = list(self._buckets), list(self.parameters.slots)
        self._suspects = set()

    def layout(self) -> list[list[str]]:
        return [[slot.name for slot in bucket.slots] for bucket in self._buckets]

    def _admit(self, slots: Sequence[Slot]) -> list[Shard]:
        buckets = self._make_buckets(slots[::-1])  # Backward meets them in roughly this order.
        self._buckets += buckets
        self._bucket_of |= {slot: bucket for bucket in buckets for slot in bucket.slots}
        self._suspects.update(slots)
        shards = (shard for bucket in buckets for shard in bucket.gradients)
        return sorted(shards, key=lambda shard: shard.slot.index)

    def _make_buckets(self, slots: Sequence[Slot]) -> list[Bucket]:
        layouts = lay_out(
            [slot.parameter.numel() for slot in slots],
            [slot.parameter.dtype for slot in slots],
            bucket_bytes=self._bucket_bytes,
            ranks=self.shard_group.size,
            keep_whole=self.keep_whole,
        )
        return [Bucket(layout, slots, self.shard_group, self.stage) for layout in layouts]

    def _begin(self, last: bool) -> None:
        if last and not self._due:  # A backward that raised has left its round unfinished.
            self._due.extend(self._agreed_buckets)
        self._awaited = {
            bucket: {slot for slot in bucket.slots if slot.trainable} for bucket in self._due
        }

    def _add(self, slot: Slot, gradient: torch.Tensor, weight: float) -> None:
        self._bucket_of[slot].add(slot, gradient, weight)

    def _arrived(self, slot: Slot) -> None:
        if self._due:
            self._awaited.get(self._bucket_of[slot], set()).discard(slot)
            self._send_ready()

    def _send_ready(self) -> None:
        for _ in range(self._count_ready()):
            self._send(self._due.popleft())

    def _count_ready(self) -> int:
        """How many of the buckets that are due may leave now."""
        return sum(1 for _ in itertools.takewhile(lambda b: not self._awaited[b], self._due))

    def _end(self) -> None:
        while self._due:
            self._send(self._due.popleft())

    def _send(self, bucket: Bucket) -> None:
        # This must not wait for another rank, which may be inside a collective of the model's.
        while self._transfers and self._transfers[0].has_arrived():
            self._transfers.popleft().wait()
        self._transfers.append(bucket.send())

    def _settle(self, leave: int = 0) -> None:
        """Wait for all but the newest `leave` transfers."""
        while len(self._transfers) > leave:
            self._transfers.popleft().wait()

    def _close(self, factor: float, update: Update) -> None:
        for bucket in self._agreed_buckets:
            if not bucket.was_sent:  # The window is closing early.
                self._send(bucket)
        report = self._report()
        if report.needs_audit:
            self._audit()
            report = self._report()
        for bucket in report.late:
            self._send(bucket)
        self._settle()
        self._used = report.used
        if not report.weight:
            update(None)
            return

        buckets = self._buckets_in_use()
        for bucket in buckets:
            for shard, gradient in bucket.gradients.items():
                shard.attach(gradient if shard.slot in self._used else None)
        shards = [shard for shard in self.shards if shard.slot in self._used]
        totals, shares = [bucket.total for bucket in buckets], self._complete(buckets)
        self._lend(Gradient(shards, totals, shares, factor / report.weight, self.group), update)

    def _complete(self, buckets: Sequence[Bucket]) -> list[torch.Tensor]:
        """Collective. Finish their totals, and return the values for which this rank answers."""
        return [bucket.share for bucket in buckets]

    def _buckets_in_use(self) -> list[Bucket]:
        return [bucket for bucket in self._buckets if not self._used.isdisjoint(bucket.slots)]

    def _report(self) -> _Report:
        """Collective. The host knows all of this, so it needs nothing from a GPU."""
        slots, buckets = self._agreed_slots, self._agreed_buckets
        local = [
            self._weight,
            self._fault is not None or bool(self._suspects),
            *(slot in self._used for slot in slots),
            *(bucket.unsent is not None for bucket in buckets),
        ]
        vector = torch.tensor(local, dtype=torch.float64, device="cpu")
        weight, needs_audit, *flags = self.group.all_reduce(vector).tolist()
        used = {slot for slot, flag in zip(slots, flags, strict=False) if flag}
        late = [bucket for bucket, flag in zip(buckets, flags[len(slots) :], strict=True) if flag]
        return _Report(weight, bool(needs_audit), used, late)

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
        return [bucket.state_dict() for bucket in self._buckets]

    def _load_sum_state(self, state: list[Any]) -> None:
        for bucket, saved in zip(self._buckets, state, strict=True):
            bucket.load_state_dict(saved)


def _checksum(tensor: torch.Tensor) -> int:
    """Of the bits, since a sum of floats depends on the number of threads."""
    return int(flat_view(tensor).view(torch.int16).sum()) if tensor.numel() else 0

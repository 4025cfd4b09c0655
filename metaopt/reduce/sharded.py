"""Stages 1 and 2: each rank reduces, updates and publishes its own share of every bucket."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from metaopt.comm.group import Group
from metaopt.comm.layout import flat_view
from metaopt.comm.tensors import sum_tensors
from metaopt.parameters.master_weights import Halving
from metaopt.parameters.shard import Shard, sum_per_tensor
from metaopt.parameters.table import Parameters, Slot
from metaopt.reduce.bucket import Bucket
from metaopt.reduce.data_parallel import DataParallelEngine


class ShardedEngine(DataParallelEngine):
    """Stage 1. Parameters keep their own memory and shards are views of it, so none goes stale."""

    kind = "stage 1"
    stage = 1

    def __init__(
        self,
        parameters: Parameters,
        group: Group,
        halving: Halving,
        bucket_mb: float,
        wire: torch.dtype | None,
        shard_group: Group,
        copies: Group,
        keep_whole: bool = False,
    ) -> None:
        """`shard_group` shares out one copy, and `copies` hold this rank's share in the others."""
        super().__init__(parameters, group, halving, bucket_mb, wire)
        shard_group.scratch.budget = group.scratch.budget
        self.shard_group, self.shard_count = shard_group, shard_group.size
        self.keep_whole = keep_whole
        self._copies = copies
        self._parts: dict[Bucket, list[list[tuple[Slot, range]]]] = {}

    def _share_weights(self, everything: bool) -> None:
        for bucket in self._agreed_buckets if everything else self._buckets_in_use():
            if bucket in self._parts and bucket.layout.size:
                parts = [
                    [flat_view(slot.parameter, part) for slot, part in owned]
                    for owned in self._parts[bucket]
                ]
                self._settle(leave=1)
                transfer = self.shard_group.start_all_gather(parts, bucket.layout.bounds)
                self._transfers.append(transfer)
        self._settle()

    def _add_shares(self, tensors: Sequence[torch.Tensor]) -> None:
        sum_tensors(self.shard_group, tensors)

    def sum_per_tensor(self, shards: Sequence[Shard], values: torch.Tensor) -> torch.Tensor:
        if self.keep_whole:
            return values
        return sum_per_tensor(self.shard_group, len(self._agreed_slots), shards, values)

    def _make_buckets(self, slots: Sequence[Slot]) -> list[Bucket]:
        buckets = super()._make_buckets(slots)
        for bucket in buckets:
            self._parts[bucket] = [
                [
                    (slot, part)
                    for position, slot in enumerate(bucket.slots)
                    if (part := bucket.layout.part(position, rank))
                ]
                for rank in range(self.shard_count)
            ]
        return buckets


class ShardedGradientEngine(ShardedEngine):
    """Stage 2. Every micro-batch is reduced at once, so a rank keeps only its share of the sum."""

    kind = "stage 2"
    stage = 2

    def _begin(self, weight: float, last: bool) -> None:
        super()._begin(weight, last=True)

    def _count_ready(self) -> int:
        # One unused parameter must not keep all other gradients in memory: once two buckets
        # wait for it, they go with those before them. Should it come after all, its bucket
        # goes again.
        complete = [
            index
            for index, bucket in enumerate(self._due)
            if not self._awaited[bucket] and any(slot.trainable for slot in bucket.slots)
        ]
        return max(super()._count_ready(), complete[-1] + 1 if len(complete) > 1 else 0)

    def _send(self, bucket: Bucket) -> None:
        self._settle(leave=1)
        super()._send(bucket)

    def end_micro_batch(self, weight: float, scale: float | None, last: bool) -> None:
        super().end_micro_batch(weight, scale, last)
        self._settle()

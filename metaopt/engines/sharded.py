"""Stages 1 and 2: each rank reduces, updates and publishes its own share of every bucket."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from metaopt.comm.group import Group
from metaopt.comm.layout import flat_view
from metaopt.engines.bucket import Bucket
from metaopt.engines.data_parallel import DataParallelEngine
from metaopt.engines.parameters import Parameters, Slot
from metaopt.engines.shard import Shard

sharded_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
"""Those whose state covers only one rank's share."""


class ShardedEngine(DataParallelEngine):
    """Stage 1. Parameters keep their own memory and shards are views of it, so none goes stale."""

    kind = "stage 1"
    stage = 1

    def __init__(
        self,
        parameters: Parameters,
        group: Group,
        bucket_mb: float,
        keep_whole: bool,
    ) -> None:
        super().__init__(parameters, group, bucket_mb)
        self.shard_count = group.size
        self.keep_whole = keep_whole
        self._parts: dict[Bucket, list[list[tuple[Slot, range]]]] = {}
        sharded_optimizers.update(parameters.optimizers)

    def publish(self, everything: bool = True) -> None:
        for bucket in self._agreed_buckets if everything else self._buckets_in_use():
            if bucket.layout.size:
                parts = [
                    [flat_view(slot.parameter, part) for slot, part in owned]
                    for owned in self._parts[bucket]
                ]
                self._settle(leave=1)
                self._transfers.append(self.group.start_all_gather(parts, bucket.layout.bounds))
        self._settle()

    def sum_per_tensor(self, shards: Sequence[Shard], values: torch.Tensor) -> torch.Tensor:
        if self.keep_whole:
            return values
        indices = [shard.slot.index for shard in shards]
        rows = torch.tensor(indices, dtype=torch.long, device=values.device)
        table = values.new_zeros(len(self._agreed_slots), *values.shape[1:])
        return self.group.all_reduce(table.index_copy_(0, rows, values))[rows]

    def fit_state(self) -> None:
        _fit_state(self.parameters.slots, self.shards)

    def _admit(self, slots: Sequence[Slot]) -> list[Shard]:
        shards = super()._admit(slots)
        for bucket in self._buckets[len(self._parts) :]:
            self._parts[bucket] = [
                [
                    (slot, part)
                    for position, slot in enumerate(bucket.slots)
                    if (part := bucket.layout.part(position, rank))
                ]
                for rank in range(self.group.size)
            ]
        _fit_state(slots, shards)
        return shards


class ShardedGradientEngine(ShardedEngine):
    """Stage 2. Every micro-batch is reduced at once, so a rank keeps only its share of the sum."""

    kind = "stage 2"
    stage = 2

    def _begin(self, last: bool) -> None:
        super()._begin(last=True)

    def _may_leave(self, bucket: Bucket) -> bool:
        # One unused parameter must not make all other gradients wait in memory. If it turns out
        # to be used after all, its bucket goes again.
        complete = sum(not self._awaited[b] and b.unsent is not None for b in self._due)
        return super()._may_leave(bucket) or complete >= 2

    def _send(self, bucket: Bucket) -> None:
        self._settle(leave=1)
        super()._send(bucket)

    def end_micro_batch(self, weight: float, scale: float | None, last: bool) -> None:
        super().end_micro_batch(weight, scale, last)
        self._settle()


def _fit_state(slots: Sequence[Slot], shards: Sequence[Shard]) -> None:
    """Some optimizers make their state when they are built, and some come with a history."""
    parts = {shard.slot: shard.part for shard in shards}
    for slot in slots:
        parameter, states = slot.parameter, slot.optimizer.state
        if slot not in parts:
            states.pop(parameter, None)
        elif parts[slot] is not None and parameter in states:
            for key, value in states[parameter].items():
                if isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                    in_memory_order = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                    states[parameter][key] = flat_view(in_memory_order, parts[slot]).clone()

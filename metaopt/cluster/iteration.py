"""One pass over loaders that differ in length, which all ranks end together."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from metaopt.cluster.loaders import certain_length, counted_batches, sampler_of
from metaopt.cluster.replay import Replay
from metaopt.cluster.sampler import Samplers
from metaopt.comm.group import Group
from metaopt.comm.meter import meter
from metaopt.errors import ClusterError

Batch = TypeVar("Batch")

_END: Any = object()


def iterate(
    loader: Iterable[Batch], group: Group, replay: Replay, samplers: Samplers
) -> Iterator[Batch]:
    """Collective. See `Cluster.iterate`."""
    samplers.end_repeat()
    # While every rank is known to have a batch, they need not ask each other.
    certain = _start_pass(loader, group)
    longest, last = _longest_of_replicas(loader, samplers, needs_batch=not certain)
    # This loop may run inside another one, while that one repeats a batch.
    with replay.paused(), counted_batches(loader, samplers) as batches:
        for index in itertools.count():
            start = time.perf_counter()
            batch = next(batches, _END)
            meter.seconds_loading += time.perf_counter() - start
            if index >= certain:
                ranks = _ranks_where(batch is not _END, group)
                if not ranks and index >= longest:
                    return
                if index == 0 and 0 < len(ranks) < group.size:
                    # A rank with no data at all needs another rank's batch to repeat.
                    last = group.gather_objects(batch if group.rank == ranks[0] else None)[ranks[0]]
            if batch is not _END:
                last = batch
                yield batch
                continue
            if last is _END:
                raise ClusterError("The loader has a length above 0, but gave no batch.")
            replay.begin()
            samplers.begin_repeat()
            try:
                yield last
            finally:
                samplers.end_repeat()
                replay.end()


def _start_pass(loader: Iterable[Any], group: Group) -> int:
    """Collective. Put samplers on one epoch, and return the shortest loader's known length."""
    length, sampler = certain_length(loader), sampler_of(loader)
    # A rank that peeked at a batch by itself is an epoch ahead.
    shortest, epoch = group.largest([-length, 0 if sampler is None else sampler.epoch])
    if sampler is not None:
        sampler.set_epoch(epoch)
    return -shortest


def _longest_of_replicas(
    loader: Iterable[Any], samplers: Samplers, needs_batch: bool
) -> tuple[int, Any]:
    """Elastic replicas can't ask each other, but must close the same number of windows.

    Returns the length of the longest share, and for a replica whose own is used up, a batch of it.
    """
    if samplers.replicas == 1 or (sampler := sampler_of(loader)) is None:
        return 0, _END
    with samplers.preserved(), sampler._as_first_rank():
        length = certain_length(loader)
        return length, next(iter(loader)) if length and needs_batch else _END


def _ranks_where(condition: bool, group: Group) -> list[int]:
    flags = torch.zeros(group.size, dtype=torch.uint8, device="cpu")
    flags[group.rank] = condition
    return group.all_reduce(flags).nonzero().flatten().tolist()

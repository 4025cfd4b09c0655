"""One pass over loaders that differ in length, which all ranks end together."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from metaopt.cluster.replay import Replay
from metaopt.cluster.sampler import ShareSampler
from metaopt.comm.group import Group
from metaopt.errors import ClusterError

Batch = TypeVar("Batch")

_END: Any = object()


def iterate(loader: Iterable[Batch], group: Group, replay: Replay) -> Iterator[Batch]:
    """Collective. See `Cluster.iterate`."""
    # While every rank is known to have a batch, they need not ask each other.
    certain = _start_pass(loader, group)
    last = _END
    # This loop may run inside another one's repeat.
    with replay.paused(), _counting(loader) as batches:
        for index in itertools.count():
            batch = next(batches, _END)
            if index >= certain:
                ranks = _ranks_where(batch is not _END, group)
                if not ranks:
                    return
                if index == 0 and len(ranks) < group.size:
                    # A rank with no data at all needs somebody's batch to repeat.
                    last = group.gather_objects(batch if group.rank == ranks[0] else None)[ranks[0]]
            if batch is not _END:
                last = batch
                yield batch
                continue
            if last is _END:
                raise ClusterError("The loader has a length above 0, but gave no batch.")
            replay.begin()
            try:
                yield last
            finally:
                replay.end()


def _start_pass(loader: Iterable[Any], group: Group) -> int:
    """Collective. Put samplers on one epoch, and return the shortest loader's known length."""
    length, sampler = 0, _sampler_of(loader)
    if isinstance(loader, Sequence):
        length = len(loader)
    elif isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        with contextlib.suppress(TypeError):  # Its sampler need not have a length.
            length = len(loader)
    # A rank that peeked at a batch by itself is an epoch ahead.
    shortest, epoch = group.largest([-length, 0 if sampler is None else sampler.epoch])
    if sampler is not None:
        sampler.set_epoch(epoch)
    return -shortest


def _ranks_where(condition: bool, group: Group) -> list[int]:
    flags = torch.zeros(group.size, dtype=torch.uint8, device="cpu")
    flags[group.rank] = condition
    return group.all_reduce(flags).nonzero().flatten().tolist()


def _sampler_of(loader: Any) -> ShareSampler | None:
    sampler = getattr(
        getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None)
    )
    return sampler if isinstance(sampler, ShareSampler) else None


@contextlib.contextmanager
def _counting(loader: Iterable[Batch]) -> Iterator[Iterator[Batch]]:
    """The loader's batches. Its sampler hears how many items the loop has had."""
    sampler = _sampler_of(loader)
    if sampler is None:
        yield iter(loader)
        return
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", 1)

    def count(batches: Iterator[Batch]) -> Iterator[Batch]:
        for number, batch in enumerate(batches, 1):
            sampler._counted = number * size
            yield batch

    sampler._counted = 0
    try:
        # A DataLoader draws a seed as it starts, which the interrupted pass has done already.
        with torch.random.fork_rng(devices=[], enabled=sampler._resume_at is not None):
            batches = iter(loader)
        yield count(batches)
    finally:
        sampler._counted = sampler._pass = None

"""Reads a loader, and tells its sampler which items have reached the training loop."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils import data

from metaopt.cluster.even_batches import EvenBatches
from metaopt.cluster.plain_loop import fixed_batch_size
from metaopt.cluster.progress import as_indices
from metaopt.cluster.sampler import Pass, Samplers, ShareSampler

Batch = TypeVar("Batch")

_TRUE_TO_LENGTH = (
    ShareSampler,
    EvenBatches,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


def certain_length(loader: Iterable[Any]) -> int:
    """How many batches the loader is sure to yield.

    Other loaders are not even asked. One that resumes yields fewer than its `len`, and a batch
    sampler may find its length by making a pass.
    """
    if isinstance(loader, Sequence):
        return len(loader)
    if isinstance(loader, data.DataLoader) and type(loader).__iter__ is data.DataLoader.__iter__:
        indices = _index_source(loader)
        source = indices.sampler if type(indices) is data.BatchSampler else indices
        if type(source) in _TRUE_TO_LENGTH:
            return len(loader)
    return 0


def sampler_of(loader: Iterable[Any]) -> ShareSampler | None:
    """The sampler that the loader's indices come from, directly or through other samplers."""
    level = [_index_source(loader)]
    for _ in range(4):
        if found := [each for each in level if isinstance(each, ShareSampler)]:
            return found[0] if len(found) == 1 else None
        sources = [each for each in level if isinstance(each, Iterable)]
        level = [value for each in sources for value in getattr(each, "__dict__", {}).values()]
    return None


@contextlib.contextmanager
def counted_batches(loader: Iterable[Batch], samplers: Samplers) -> Iterator[Iterator[Batch]]:
    """The loader's batches. Until the block ends, a checkpoint finds its sampler in this pass."""
    sampler = sampler_of(loader)
    if sampler is None:
        yield _uncounted(loader, samplers)
        return
    sampler._hold_pass = True
    try:
        with contextlib.closing(_Counter(loader, sampler)) as counter:
            yield counter
    finally:
        sampler._hold_pass, sampler._pass = False, None


class _Counter(Iterator[Any]):
    def __init__(self, loader: Any, sampler: ShareSampler) -> None:
        self._sampler, self._source = sampler, _index_source(loader)
        self._batch_size = _fixed_batch_size(loader, sampler)
        self._pass: Pass | None = None
        self._is_ordered = getattr(loader, "in_order", True) or not loader.num_workers

        at_snapshot, since_snapshot = _settle_loader_state(loader, sampler)
        if at_snapshot or since_snapshot:
            # A loader that has no state of the sampler to load reads the pass up to where it was.
            sampler._skip = None if self._batch_size and at_snapshot else 0
        self._count = since_snapshot + (0 if self._batch_size else at_snapshot)
        self._log = sampler._batches = []
        # A DataLoader draws a seed when it starts its workers. The saved run has drawn that one.
        keeps_workers = getattr(loader, "persistent_workers", False) and sampler.epoch > 0
        seeded = sampler._progress is not None or (sampler._restored and keeps_workers)
        with torch.random.fork_rng(devices=[], enabled=seeded), self._recording(loader):
            self._batches = iter(loader)

    def __next__(self) -> Any:
        if self._pass is not None:
            self._sampler._pass = self._pass  # The loop's body may have made a pass of its own.
        try:
            batch = next(self._batches)
            self._count += 1
            return batch
        finally:
            current = self._sampler._pass
            if current is not None and current is not self._pass:
                # A batch sampler that runs through several epochs can be counted in its first only.
                current.used = self._used if self._pass is None else lambda _: None
                self._pass = current

    def close(self) -> None:
        """The pass refers back to this object, and that cycle would keep workers alive."""
        self._pass = None

    def _used(self, own: Pass) -> int | torch.Tensor | None:
        if not self._is_ordered:
            return None
        if self._batch_size is not None:
            return min(own.drawn, own.skipped + self._count * self._batch_size)
        if len(self._log) < self._count:
            return None
        return as_indices(self._log[: self._count], own.indices[: own.drawn])

    @contextlib.contextmanager
    def _recording(self, loader: Any) -> Iterator[None]:
        """An iterator that is made inside reads its batch sampler through a `_Recorder`."""
        # A loader must see a batch sampler's own `state_dict`, so such a one is not wrapped.
        is_plain = isinstance(loader, data.DataLoader) and not hasattr(self._source, "state_dict")
        if self._batch_size is not None or not is_plain:
            yield
            return
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(loader)[name] = _Recorder(self._source, self._sampler)
        try:
            yield
        finally:
            vars(loader)[name] = self._source


class _Recorder:
    """Notes what a batch sampler yields, since its batches may have any size and any order."""

    def __init__(self, source: Any, sampler: ShareSampler) -> None:
        self._source, self._sampler = source, sampler

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        log = self._sampler._batches
        for batch in self._source:
            log.append([batch] if isinstance(batch, int) else copy.copy(batch))
            yield batch


def _uncounted(loader: Iterable[Batch], samplers: Samplers) -> Iterator[Batch]:
    """It may wrap a DataLoader, whose position holds if the loop has had all of its batches."""
    count = 0

    def used(own: Pass, earlier: int) -> int | None:
        batches = own.loop and own.loop.batches(own.drawn - own.skipped)
        return own.used_by_loop() if batches == count - earlier else None

    before = {sampler: sampler._open_pass() for sampler in samplers.live()}
    for batch in loader:
        for sampler, former in before.items():
            if (own := sampler._open_pass()) is not None and own is not former:
                own.used = functools.partial(used, earlier=count)
        count += 1
        yield batch
        before = {sampler: sampler._open_pass() for sampler in samplers.live()}


def _settle_loader_state(loader: Any, sampler: ShareSampler) -> tuple[int, int]:
    """The batches that a `StatefulDataLoader` will skip: up to its last snapshot, and after it.

    It skips none if its pass had ended, or if the epoch is now divided among other ranks. Then it
    loads its state, such as its data set's, in an iterator that is never read.
    """
    if getattr(loader, "_initial_iter_for_state_dict", False):
        loader.load_state_dict(loader.state_dict())  # Drop the iterator that `state_dict` made.
    if not (state := getattr(loader, "next_iter_state", None)):
        return 0, 0
    if "_snapshot" in state:  # It has workers.
        counts = state["_snapshot"]["_snapshot_step"], state["_steps_since_snapshot"]
    else:
        counts = state["_num_yielded"], 0
    same_pass = not sampler._restored or sampler._used_so_far()[1]
    if same_pass and any(counts) and not state["_iterator_finished"]:
        return counts
    fields, sampler._progress = dict(vars(sampler)), None
    with torch.random.fork_rng(devices=[]):
        iter(loader)
    vars(sampler).update(fields)
    return 0, 0


def _index_source(loader: Any) -> Any:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return getattr(loader, "sampler", None) if batch_sampler is None else batch_sampler


def _fixed_batch_size(loader: Any, sampler: ShareSampler) -> int | None:
    """How many of the sampler's items, in its order, make a batch. `None` if that is not known."""
    source = _index_source(loader)
    if source is sampler and not isinstance(loader, data.DataLoader):
        return None
    # A StatefulDataLoader passes the sampler its state only through its own kind of BatchSampler.
    package = "torchdata." if hasattr(loader, "next_iter_state") else "torch."
    return fixed_batch_size(source, sampler, (package,))

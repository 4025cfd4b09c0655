"""How far a `for` loop has got in a DataLoader that was not given to `cluster.iterate`."""

from __future__ import annotations

import weakref
from collections.abc import Sized
from typing import Any

from torch.utils import data

from metaopt import torch_private


class PlainLoop:
    """`iterator` is the DataLoader's, which draws from `sampler` ahead of the loop."""

    def __init__(self, iterator: Any, sampler: Sized) -> None:
        self._iterator = weakref.ref(iterator)
        source = torch_private.index_source_of(iterator)
        self._batch_size = fixed_batch_size(source, sampler, ("torch.", "torchdata."))
        self._drops_last = source is not sampler and getattr(source, "drop_last", False)

    @classmethod
    def reading(cls, sampler: Sized) -> PlainLoop | None:
        """For a sampler that is being asked for its first index, if a DataLoader asks."""
        iterator = torch_private.loader_iterator_on_stack()
        return None if iterator is None else cls(iterator, sampler)

    @property
    def is_ahead(self) -> bool:
        """Whether its workers have batches that the loop is yet to get."""
        iterator = self._iterator()
        return iterator is not None and torch_private.batches_in_flight(iterator) != 0

    def batches(self, drawn: int) -> int | None:
        """How many the loop has got, of so many items. `None` if that is not known."""
        iterator, size = self._iterator(), self._batch_size
        ahead = 0 if iterator is None else torch_private.batches_in_flight(iterator)
        if size is None or ahead is None:
            return None
        return (drawn // size if self._drops_last else -(-drawn // size)) - ahead

    def items(self, drawn: int) -> int | None:
        batches = self.batches(drawn)
        return None if batches is None else min(drawn, batches * (self._batch_size or 1))


def fixed_batch_size(source: Any, sampler: object, packages: tuple[str, ...]) -> int | None:
    """How many of the sampler's items, in its order, make each batch of a DataLoader's `source`.

    That is known for the `BatchSampler` of these `packages`.
    """
    if source is sampler:
        return 1
    if isinstance(source, data.BatchSampler) and source.sampler is sampler:
        return source.batch_size if source.__iter__.__module__.startswith(packages) else None
    return None

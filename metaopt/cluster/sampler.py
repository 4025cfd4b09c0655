"""Splits a data set among ranks, and knows how far an epoch has got."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.utils.data import Sampler

_Identity = tuple[int, bool, int]
_Position = tuple[int, int, int, bool]
"""The epoch, the items of it that came before this pass, those that this rank has used since, and
whether the pass has begun."""


class ShareSampler(Sampler[int]):
    """Gives each index to exactly one rank. Shares differ in length by one at most.

    Ranks take turns along one order. So what they have used is always the start of that order, and
    any number of ranks can go on from there.
    """

    def __init__(self, size: int, rank: int, world_size: int, shuffle: bool, seed: int) -> None:
        self._identity = (size, bool(shuffle), seed)
        self._rank, self._world_size = rank, world_size
        self.epoch = 0
        """That of the next pass. After a `load`, it is the one that was under way."""
        self._resume_at: int | None = None
        self._pass: tuple[int, int] | None = None
        self._drawn = 0
        self._counted: int | None = None
        """Set by `iterate`, which knows what the loop has used. Workers draw ahead of that."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Without it, each pass follows on from the last."""
        if epoch != self.epoch:
            self.epoch, self._resume_at = epoch, None

    def __len__(self) -> int:
        return len(range(self._identity[0])[self._share(self._resume_at or 0)])

    def __iter__(self) -> Iterator[int]:
        # A generator, because a DataLoader with workers makes iterators that it never reads.
        size, shuffle, seed = self._identity
        epoch, start = self._pass = (self.epoch, self._resume_at or 0)
        self.epoch, self._resume_at, self._drawn = epoch + 1, None, 0
        order = torch.arange(size, device="cpu")
        if shuffle:
            # Not seed + epoch, which would give seed 1 the orders of seed 0, one epoch early.
            generator = torch.Generator().manual_seed((seed * 1_000_003 + epoch) % 2**63)
            order = torch.randperm(size, generator=generator, device="cpu")
        try:
            for index in order[self._share(start)].tolist():
                self._drawn += 1
                yield index
        finally:
            if self._counted is None and self._pass == (epoch, start):
                self._pass = None

    def _share(self, start: int) -> slice:
        return slice(start + self._rank, None, self._world_size)

    def _position(self) -> _Position:
        if self._pass is None:
            return self.epoch, self._resume_at or 0, 0, self._resume_at is not None
        used = self._drawn if self._counted is None else min(self._drawn, self._counted)
        return *self._pass, used, True


class Samplers:
    """A job's samplers, told apart by their data set's size, `shuffle` and `seed`."""

    def __init__(self, data_rank: int, data_size: int) -> None:
        self._share = (data_rank, data_size)
        self._live: weakref.WeakValueDictionary[_Identity, ShareSampler]
        self._live = weakref.WeakValueDictionary()
        self._restored: dict[_Identity, tuple[int, int | None]] = {}

    def add(self, sampler: ShareSampler) -> ShareSampler:
        self._live[sampler._identity] = sampler
        sampler._rank, sampler._world_size = self._share
        if position := self._restored.pop(sampler._identity, None):
            sampler.epoch, sampler._resume_at = position
            sampler._pass = None
        return sampler

    def split_over(self, data_rank: int, data_size: int) -> None:
        """Passes that start from now on give each item to one of `data_size` data ranks."""
        self._share = (data_rank, data_size)
        for sampler in self._live.values():
            sampler._rank, sampler._world_size = self._share

    def positions(self) -> dict[_Identity, _Position]:
        return {identity: sampler._position() for identity, sampler in self._live.items()}

    def restore(self, saved: Sequence[Mapping[_Identity, _Position]]) -> None:
        """From every saved data rank's `positions`. A later sampler gets its own when made."""
        self._restored = {}
        for identity, (epoch, start, _, begun) in saved[0].items():
            if all(identity in positions for positions in saved):
                used = sum(positions[identity][2] for positions in saved)
                self._restored[identity] = (epoch, start + used if begun else None)
        for sampler in list(self._live.values()):
            self.add(sampler)

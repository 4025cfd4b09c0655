"""Splits a data set among ranks."""

from collections.abc import Iterator

import torch
from torch.utils.data import Sampler


class ShareSampler(Sampler[int]):
    """Gives each index to exactly one rank. Shares differ in length by one at most."""

    def __init__(self, size: int, rank: int, world_size: int, shuffle: bool, seed: int) -> None:
        self._size = size
        self._share = slice(rank, None, world_size)
        self._shuffle = shuffle
        self._seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Without it, each pass follows on from the last."""
        self.epoch = epoch

    def __len__(self) -> int:
        return len(range(self._size)[self._share])

    def __iter__(self) -> Iterator[int]:
        # A generator, because a DataLoader with workers makes iterators that it never reads.
        epoch, self.epoch = self.epoch, self.epoch + 1
        if self._shuffle:
            # Not seed + epoch, which would give seed 1 the orders of seed 0, one epoch early.
            generator = torch.Generator().manual_seed((self._seed * 1_000_003 + epoch) % 2**63)
            order = torch.randperm(self._size, generator=generator, device="cpu")
            yield from order[self._share].tolist()
        else:
            yield from range(self._size)[self._share]

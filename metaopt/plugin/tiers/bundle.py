"""Shards as flat vectors, which all the ranks that have them divide among themselves."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence

import torch

from metaopt.comm.group import Group
from metaopt.comm.layout import flat_view, pack
from metaopt.comm.tensors import BUNDLE_BYTES
from metaopt.optim.norms import widened
from metaopt.parameters.shard import Piece, Shard
from metaopt.plugin.job import Job


def make_bundles(shards: Sequence[Shard], job: Job, replicas: Group) -> list[Bundle]:
    by_copies = collections.defaultdict(list)
    for shard in shards:
        by_copies[job.reducer.peers_of(shard.param.placement).copies].append(shard)
    bundles = []
    for copies, own in by_copies.items():
        weights = [shard.stored for shard in own]
        runs = pack([w.nbytes for w in weights], [w.dtype for w in weights], BUNDLE_BYTES)
        bundles += [Bundle([own[i] for i in run], replicas, copies) for run in runs]
    return bundles


class Bundle:
    """Some shards, seen as one flat vector of which each rank that holds them has a *share*.

    The vector is cut among the `copies` in a replica, and each piece again among the `replicas`.
    So no value crosses between two replicas twice.
    """

    def __init__(self, shards: Sequence[Shard], replicas: Group, copies: Group) -> None:
        self.shards, self.replicas, self._copies = shards, replicas, copies
        self._sizes = [len(shard.elements) for shard in shards]
        self._grid = (copies.size, replicas.size)
        self._share = -(-sum(self._sizes) // (copies.size * replicas.size))

    def rows(self) -> torch.Tensor:
        """This rank's own weights in its piece, with a row for each replica's share."""
        return self._gather(lambda shard: flat_view(shard.weight))[self._copies.rank]

    def mask(self, names: Collection[str]) -> torch.Tensor:
        """Which elements of the share belong to these parameters."""
        vector = self._gather(lambda shard: shard.name in names)
        return vector[self._copies.rank, self.replicas.rank] != 0

    def spread(self, rows: torch.Tensor, names: Collection[str]) -> None:
        """Collective. Join the copies' pieces, and make that the weights of these parameters."""
        copies, vector = self._copies, rows
        if copies.size > 1 and self._share:
            vector = self._empty()
            vector[copies.rank] = rows
            copies.gather_rows(vector.flatten(1))
        for shard, place in self._places(vector):
            if shard.name in names:
                flat_view(shard.weight).copy_(place)

    def pieces(self, key: str, share: torch.Tensor) -> list[Piece]:
        """A share, cut into the parts of parameters that it covers."""
        pieces = []
        # Where each shard starts, counted from the start of the share.
        offset = -(self._copies.rank * self._grid[1] + self.replicas.rank) * self._share
        for shard, size in zip(self.shards, self._sizes, strict=True):
            start, stop = max(offset, 0), min(offset + size, self._share)
            if start < stop:
                part = shard.elements[start - offset : stop - offset]
                pieces.append(Piece(key, shard.name, part, share[start:stop]))
            offset += size
        return pieces

    def _empty(self) -> torch.Tensor:
        like = self.shards[0].weight
        return like.new_zeros(*self._grid, self._share, dtype=widened(like.dtype))

    def _gather(self, value_of: Callable[[Shard], torch.Tensor | bool]) -> torch.Tensor:
        vector = self._empty()
        for shard, place in self._places(vector):
            place[:] = value_of(shard)
        return vector

    def _places(self, vector: torch.Tensor) -> list[tuple[Shard, torch.Tensor]]:
        places = vector.view(-1)[: sum(self._sizes)].split(self._sizes)
        return list(zip(self.shards, places, strict=True))

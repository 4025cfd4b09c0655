"""How the weights of separate replicas meet."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import torch

from metaopt.cluster import Cluster
from metaopt.comm.layout import flat_view, pack
from metaopt.comm.process_groups import subdivide
from metaopt.comm.tensors import BUNDLE_BYTES, broadcast_tensors, sum_tensors
from metaopt.optim.norms import widened
from metaopt.parameters.shard import Piece, Shard
from metaopt.reduce.base import Engine


class Replicas:
    """Collective. The groups in which ranks of different replicas talk."""

    def __init__(self, cluster: Cluster, replicas: Sequence[Sequence[int]], engine: Engine) -> None:
        self.device = engine.device
        self.everyone = cluster._groups.shared([range(cluster.world_size)], self.device)
        self.counterparts = cluster._groups.shared(
            [sorted(ranks) for ranks in zip(*replicas, strict=True)], self.device
        )
        """One rank of each replica, all holding the same shards."""
        self.copies = cluster._groups.shared(
            subdivide(replicas, engine.shard_count)[1], self.device
        )
        """The ranks of this replica that hold the same shards."""

    def bundle(self, shards: Sequence[Shard]) -> list[Bundle]:
        weights = [shard.stored for shard in shards]
        runs = pack([w.nbytes for w in weights], [w.dtype for w in weights], BUNDLE_BYTES)
        return [Bundle([shards[index] for index in run], self) for run in runs]

    def adopt_first(self, shards: Sequence[Shard]) -> None:
        """Collective. Every replica's shards become replica 0's."""
        broadcast_tensors(self.counterparts, [shard.weight for shard in shards])

    def average_state(self, shards: Sequence[Shard]) -> None:
        """Collective. Average the optimizer's per-element state over the replicas that have it."""
        own = {
            (shard.name, key): value
            for shard in shards
            for key, value in shard.state.items()
            if key != "step"  # For a 0-dim parameter, its shape gives no clue.
            and isinstance(value, torch.Tensor)
            and value.is_floating_point()
            and value.shape == shard.stored.shape
        }
        # A replica that never used a parameter has no state for it.
        offers = self.counterparts.gather_objects({k: (v.shape, v.dtype) for k, v in own.items()})
        sums = {
            key: torch.zeros(shape, dtype=widened(dtype), device=self.device)
            for key, (shape, dtype) in {k: v for offer in offers for k, v in offer.items()}.items()
        }
        for key, value in own.items():
            sums[key].copy_(value)
        sum_tensors(self.counterparts, list(sums.values()))
        for key, value in own.items():
            value.copy_(sums[key] / sum(key in offer for offer in offers))


class Bundle:
    """Some shards, seen as one flat vector of which each rank that holds them has a *share*.

    The vector is cut among the copies in a replica, and each piece again among the replicas. So
    a share is 1/world of the model, and no value crosses between two replicas twice.
    """

    def __init__(self, shards: Sequence[Shard], replicas: Replicas) -> None:
        self.shards = shards
        self.counterparts = replicas.counterparts
        self._replicas = replicas
        self._sizes = [len(shard.elements) for shard in shards]
        self._grid = (replicas.copies.size, replicas.counterparts.size)
        self._share = -(-sum(self._sizes) // (self._grid[0] * self._grid[1]))

    def rows(self) -> torch.Tensor:
        """This rank's own weights in its piece, with a row for each replica's share."""
        return self._gather(lambda shard: flat_view(shard.weight))[self._replicas.copies.rank]

    def mask(self, names: Collection[str]) -> torch.Tensor:
        """Which elements of the share belong to these parameters."""
        vector = self._gather(lambda shard: shard.name in names)
        return vector[self._replicas.copies.rank, self.counterparts.rank] != 0

    def spread(self, rows: torch.Tensor, names: Collection[str]) -> None:
        """Collective. Join the copies' pieces, and make that the weights of these parameters."""
        copies, vector = self._replicas.copies, rows
        if copies.size > 1 and self._share:
            vector = self._empty()
            vector[copies.rank] = rows
            copies.gather_rows(vector.flatten(1))
        for shard, place in self._places(vector):
            if shard.name in names:
                flat_view(shard.weight).copy_(place)

    def pieces(self, key: str, share: torch.Tensor) -> list[Piece]:
        """A share, cut into the parts of parameters that it covers."""
        replicas, pieces = self._replicas, []
        # Where each shard starts, counted from the start of the share.
        offset = -(replicas.copies.rank * self._grid[1] + replicas.counterparts.rank) * self._share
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

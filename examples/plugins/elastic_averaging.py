"""A member of the replica tier, with state that checkpoints hold and reshard.

metaopt.register(ElasticAveraging)
strategy.easgd = True
strategy.easgd_configs = {"period": 8, "replica_size": 2}
"""

from collections.abc import Set
from dataclasses import dataclass

import torch

from metaopt import plugin


class ElasticAveraging(plugin.ReplicaTier):
    """EASGD (Zhang, Choromanska and LeCun, 2015). R replicas are pulled towards a centre c.

        d = (pull / R)·(w − c)
        w ← w − d,  and  c ← c + sum over replicas of d

    The replicas still differ after a meeting. `synchronize` moves them all to the centre.
    """

    name = "easgd"

    @dataclass
    class Config:
        period: int = plugin.option(4, "Windows between meetings.", at_least=1)
        pull: float = plugin.option(0.9, "How far the centre moves to the mean.", above=0, below=1)
        replica_size: int = plugin.option(1, "Ranks that share one model.", at_least=1)

    def setup(self) -> None:
        super().setup()
        self.centres: dict[plugin.Shard, torch.Tensor] = {}

    def step(self) -> None:
        self._follow_shards()  # Before their first update, the replicas' weights are the same.
        super().step()

    def block_ends(self) -> bool:
        period: int = self.config.period
        return self.windows % period == 0

    def meet(self) -> None:
        replicas = self.job.topology.collectives("replica")
        rate = self.config.pull / replicas.size
        moves = [rate * (shard.weight - centre) for shard, centre in self.centres.items()]
        for shard, move in zip(self.centres, moves, strict=True):
            shard.weight.sub_(move)
        plugin.sum_tensors(replicas, moves)
        for centre, total in zip(self.centres.values(), moves, strict=True):
            centre.add_(total)

    @torch.no_grad()
    def synchronize(self) -> None:
        self._follow_shards()
        super().synchronize()
        for shard, centre in self.centres.items():
            shard.weight.copy_(centre)
        self.publish()

    def weights_loaded(self, names: Set[str]) -> None:
        self.centres = {shard: c for shard, c in self.centres.items() if shard.name not in names}

    def pieces(self) -> list[plugin.Piece]:
        self._follow_shards()
        return [shard.piece("centre", centre) for shard, centre in self.centres.items()]

    def _follow_shards(self) -> None:
        """Unfreezing adds shards and a load may replace them. A new centre starts as the weight."""
        self.centres = {
            shard: self.centres[shard] if shard in self.centres else shard.weight.detach().clone()
            for shard in self.shards()
        }

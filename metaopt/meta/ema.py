"""An exponential moving average of the weights."""

from collections.abc import Set
from dataclasses import dataclass

import torch

from metaopt import torch_private
from metaopt.comm.layout import flat_view
from metaopt.optim.norms import widened
from metaopt.options.typed import option
from metaopt.parameters.shard import Piece, Shard
from metaopt.plugin.base import MetaOptimizer
from metaopt.plugin.context import Context
from metaopt.plugin.footprint import Footprint
from metaopt.plugin.registry import register


@register
class Ema(MetaOptimizer):
    """Keeps an average of the weights, which is sharded as the optimizer's state is.

        e ← decay·e + (1 − decay)·w        after each update; e starts as w

        strategy.ema = True
        with optimizer.averaged_weights():
            evaluate(model)

    Buffers are not averaged.
    """

    name = "ema"
    tier = "average"
    order = 0
    needs = "elementwise"

    @dataclass
    class Config:
        decay: float = option(0.999, "The share of the average that stays.", at_least=0, at_most=1)

    config: Config

    @classmethod
    def estimate(cls, footprint: Footprint, context: Context) -> None:
        footprint.state += footprint.precise_share

    def setup(self) -> None:
        self._averages: dict[Shard, torch.Tensor] = {}
        self.averages()

    def averages(self) -> dict[Shard, torch.Tensor]:
        # Parameters that were added or unfrozen come last, and have not been updated yet.
        for shard in self.shards()[len(self._averages) :]:
            weight = shard.weight.detach()
            self._averages[shard] = weight.to(widened(weight.dtype), copy=True)
        return self._averages

    def step(self) -> None:
        averages = self.averages()
        self.inner.step()
        if self.outcome.applied and averages:
            weights = [shard.weight.to(average.dtype) for shard, average in averages.items()]
            torch_private.lerp_all(list(averages.values()), weights, 1 - self.config.decay)

    def weights_loaded(self, names: Set[str]) -> None:
        for shard, average in self._averages.items():
            if shard.name in names:
                average.copy_(shard.weight)

    def pieces(self) -> list[Piece]:
        return [
            Piece("average", shard.name, shard.elements, flat_view(average), of_replica=True)
            for shard, average in self.averages().items()
        ]

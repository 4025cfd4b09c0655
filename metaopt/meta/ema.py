"""An exponential moving average of the weights."""

from collections.abc import Set
from dataclasses import dataclass

import torch

from metaopt import torch_private
from metaopt.optim.norms import widened
from metaopt.plugin import (
    AverageTier,
    Piece,
    Shard,
    option,
    register,
)


@register
class Ema(AverageTier):
    """Keeps an average of the weights, which is sharded as the optimizer's state is.

        e ← decay·e + (1 − decay)·w        after each update; e starts as w

        strategy.ema = True
        with optimizer.averaged_weights():
            evaluate(model)

    Buffers are not averaged.
    """

    name = "ema"
    order = 0
    needs = "elementwise"

    @dataclass
    class Config:
        decay: float = option(0.999, "The share of the average that stays.", at_least=0, at_most=1)

    config: Config

    def setup(self) -> None:
        self._averages: dict[Shard, torch.Tensor] = {}
        self.averages()

    def averages(self) -> dict[Shard, torch.Tensor]:
        if (shards := self.shards()) != list(self._averages):  # New ones have had no update yet.
            known = self._averages
            self._averages = {s: known[s] if s in known else _widened_copy(s) for s in shards}
        return self._averages

    def step(self) -> None:
        averages = self.averages()
        self.inner.step()
        if self.outcome.applied and averages:
            weights = [shard.weight.to(average.dtype) for shard, average in averages.items()]
            torch_private.lerp_all(list(averages.values()), weights, 1 - self.config.decay)

    def weights_loaded(self, names: Set[str]) -> None:
        for shard, average in self.averages().items():
            if shard.name in names:
                average.copy_(shard.weight)

    def pieces(self) -> list[Piece]:
        return [shard.piece("average", average) for shard, average in self.averages().items()]


def _widened_copy(shard: Shard) -> torch.Tensor:
    return shard.weight.detach().to(widened(shard.weight.dtype), copy=True)

"""Layer-wise adaptive rate scaling."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from metaopt.errors import StrategyError
from metaopt.optim.batch import Entry, batches
from metaopt.optim.lars import add_decay, batch_step, momentum_step, trust_ratios
from metaopt.optim.norms import squared_norms
from metaopt.optim.on_device import to_device
from metaopt.plugin import (
    Context,
    Refusal,
    RuleTier,
    Shard,
    Strategy,
    option,
    register,
)


@register
class Lars(RuleTier):
    """Takes the place of SGD, with a step for each tensor in proportion to the tensor's norm.

        g ← g + weight_decay·w                              SGD's own decay
        r = lars_coeff·‖w‖ / (‖g‖ + λ‖w‖ + epsilon)         1 if either norm is 0
        v ← momentum·v + lr·r·(g + λw)                      λ is lars_weight_decay
        w ← w − v

    An excluded tensor has λ = 0 and r = 1. A parameter group may have its own `lars_coeff`, `eps`,
    `trust_ratio` and `state_dtype`, as in `metaopt.optim.Lars`.

        strategy.lars = True
        optimizer = torch.optim.SGD(model.parameters(), lr=2.0, momentum=0.9)

    You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks".
    """

    name = "lars"
    order = 0
    needs = "elementwise"  # It sums its norms across ranks.
    runs_ahead = True

    @dataclass
    class Config:
        lars_coeff: float = option(0.001, "The trust coefficient.", above=0)
        lars_weight_decay: float | None = option(
            0.0005, "λ. With None, each group's weight_decay serves as λ instead.", at_least=0
        )
        epsilon: float = option(0.0, "Added to the trust ratio's denominator.", at_least=0)
        exclude_from_weight_decay: list[str] = option(
            [], "Excludes the parameters whose name contains one of these."
        )
        exclude_1d: bool = option(False, "Excludes tensors of at most one dimension.")

    config: Config

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        for found in context.optimizer_classes:
            if found is not torch.optim.SGD:  # A subclass's own step would be passed over.
                return Refusal(
                    f"lars needs torch.optim.SGD inside, but got {found.__name__}. "
                    "Use SGD with momentum, or for Adam and AdamW use strategy.lamb."
                )
        return Refusal(problem) if (problem := _unsupported(context.groups)) else True

    @classmethod
    def enable(cls, strategy: Strategy, context: Context) -> None:
        super().enable(strategy, context)
        strategy.lars_configs = {"lars_coeff": 0.01}

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        config = cls.config_in(context)
        notes = [
            f"no parameter's name contains {part!r}"
            for part in config.exclude_from_weight_decay
            if not any(part in name for name in context.parameter_shapes)
        ]
        if config.lars_weight_decay and any(group["weight_decay"] for group in context.groups):
            notes.append("SGD's weight_decay and lars_weight_decay both apply")
        return notes

    def step(self) -> None:
        config, groups = self.config, self.job.param_groups
        if problem := _unsupported(groups):
            raise StrategyError(problem)
        takes_flag = all(group["momentum"] > 0 and not group.get("state_dtype") for group in groups)
        if not takes_flag and self.is_skipped():
            return
        skip = self.skip_flag()
        if config.lars_weight_decay is not None and any(group["weight_decay"] for group in groups):
            shards = self.shards()
            decays = [float(shard.group["weight_decay"]) for shard in shards]
            add_decay([s.gradient for s in shards], [s.weight for s in shards], decays)

        gradient_squares, shards = self.job.gradient_squares(), self.shards()
        weights = [shard.weight for shard in shards]
        squares = torch.stack([squared_norms(weights, self.job.device), gradient_squares], dim=1)
        weight_norms, gradient_norms = self.sum_per_tensor(squares).sqrt().unbind(1)
        excluded = [self._is_excluded(shard) for shard in shards]
        decays = [0.0 if out else self._decay(s) for s, out in zip(shards, excluded, strict=True)]
        own = [shard.group for shard in shards]
        table = [
            decays,
            [float(group.get("lars_coeff", config.lars_coeff)) for group in own],
            [float(group.get("eps", config.epsilon)) for group in own],
            [out or not g.get("trust_ratio", True) for g, out in zip(own, excluded, strict=True)],
            [float(group["lr"]) for group in own],
        ]
        *settings, is_plain, lrs = to_device(table, torch.float64, weight_norms.device)
        ratios = trust_ratios(weight_norms, gradient_norms, *settings)
        rates = ratios.masked_fill_(is_plain.bool(), 1.0) * lrs
        self.report_trust_ratios(ratios)

        if any(group.get("state_dtype") for group in groups):
            for batch in batches([Entry(s.weight, s.gradient, s.state, s.group) for s in shards]):
                batch_step(batch, rates[batch.indices], [decays[i] for i in batch.indices])
            return
        for shard, weight in zip(shards, weights, strict=True):
            if (velocity := shard.state.get("velocity")) is None:
                shard.state["velocity"] = torch.zeros_like(weight)
            elif (velocity.dtype, velocity.stride()) != (weight.dtype, weight.stride()):
                shard.state["velocity"] = torch.empty_like(weight).copy_(velocity)
        momentum_step(
            weights,
            [shard.gradient for shard in shards],
            [shard.state["velocity"] for shard in shards],
            rates=rates,
            momenta=[float(group["momentum"]) for group in own],
            decays=decays,
            skip=skip,
        )

    def _is_excluded(self, shard: Shard) -> bool:
        by_name = any(part in shard.name for part in self.config.exclude_from_weight_decay)
        return by_name or (self.config.exclude_1d and len(shard.shape) <= 1)

    def _decay(self, shard: Shard) -> float:
        decay = self.config.lars_weight_decay
        return float(shard.group["weight_decay"]) if decay is None else decay


def _unsupported(groups: Iterable[Mapping[str, Any]]) -> str | None:
    for group in groups:
        for key in ("nesterov", "dampening", "maximize"):
            if group.get(key):
                return f"lars has no form with SGD's {key}={group[key]}. Turn one of them off."
    return None

"""Layer-wise adaptive moments."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from metaopt.errors import StrategyError
from metaopt.optim.adam import Adam, AdamW
from metaopt.optim.batch import Entry
from metaopt.optim.eight_bit import has_eight_bit_state
from metaopt.optim.lamb import lamb_step
from metaopt.plugin import (
    Context,
    Refusal,
    RuleTier,
    Shard,
    option,
    register,
)

_ADAMS = (torch.optim.Adam, torch.optim.AdamW, Adam, AdamW)


@register
class Lamb(RuleTier):
    """Takes the place of Adam, with a step for each tensor in proportion to the tensor's norm.

        u = m̂/(√v̂ + eps) + λw                    Adam's moments; λ is lamb_weight_decay
        r = min(‖w‖, max_weight_norm)/‖u‖        1 if either side is 0
        w ← w − lr·r·u

    An excluded tensor has λ = 0 and r = 1. Adam or AdamW gives lr, betas and eps, and its own
    decay is not applied. A parameter group may have its own `max_weight_norm`, `trust_ratio` and
    `trust_bounds`, as in `metaopt.optim.Lamb`.

        strategy.lamb = True
        optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, eps=1e-6)

    You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes".
    """

    name = "lamb"
    order = 10
    needs = "elementwise"  # It sums its norms across ranks.
    runs_ahead = True

    @dataclass
    class Config:
        lamb_weight_decay: float | None = option(
            0.01, "λ. With None, each group's weight_decay serves as λ instead.", at_least=0
        )
        exclude_from_weight_decay: list[str] = option(
            [], "Excludes the parameters whose name contains one of these."
        )
        exclude_1d: bool = option(False, "Excludes tensors of at most one dimension.")
        bias_correction: bool = option(True, "If false, m̂ and v̂ are the moments as they are.")
        max_weight_norm: float | None = option(
            None, "The cap on ‖w‖ in the trust ratio. 0 turns the ratio off.", at_least=0
        )

    config: Config

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        for found in context.optimizer_classes:
            if found not in _ADAMS:  # A subclass's own step would be passed over.
                return Refusal(
                    f"lamb needs Adam or AdamW inside, but got {found.__name__}. "
                    "Use one of those, or for SGD use strategy.lars."
                )
        is_split = context.axis_size("tensor") * context.axis_size("expert") > 1
        if is_split and has_eight_bit_state(context.groups):
            return Refusal("8-bit state needs whole tensors, but this rule updates split ones.")
        return Refusal(problem) if (problem := _unsupported(context.groups)) else True

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        config = cls.config_in(context)
        notes = [
            f"no parameter's name contains {part!r}"
            for part in config.exclude_from_weight_decay
            if not any(part in name for name in context.parameter_shapes)
        ]
        decay = config.lamb_weight_decay
        if decay is not None and any(g["weight_decay"] not in (0, decay) for g in context.groups):
            notes.append("lamb_weight_decay takes the place of the optimizer's weight_decay")
        return notes

    def step(self) -> None:
        shards, groups = self.shards(), self.job.param_groups
        if problem := _unsupported(groups):
            raise StrategyError(problem)
        if any(group.get("state_dtype") for group in groups) and self.is_skipped():
            return  # The kernels for such state take no flag.
        skip = self.skip_flag()
        settings = {
            (id(group), excluded): self._settings(group, excluded)
            for group in groups
            for excluded in (False, True)
        }
        entries = [
            Entry(s.weight, s.gradient, s.state, settings[id(s.group), self._is_excluded(s)])
            for s in shards
        ]
        add_up = self.sum_per_tensor if self.job.shards_are_partial else None
        self.report_trust_ratios(lamb_step(entries, self.job.device, add_up, skip))

    def _is_excluded(self, shard: Shard) -> bool:
        by_name = any(part in shard.name for part in self.config.exclude_from_weight_decay)
        return by_name or (self.config.exclude_1d and len(shard.shape) <= 1)

    def _settings(self, group: Mapping[str, Any], excluded: bool) -> dict[str, Any]:
        """What `metaopt.optim.Lamb` would have in this group."""
        config = self.config
        decay = config.lamb_weight_decay
        return {
            "max_weight_norm": config.max_weight_norm,
            **group,
            "weight_decay": 0.0 if excluded else group["weight_decay"] if decay is None else decay,
            "trust_ratio": group.get("trust_ratio", True) and not excluded,
            "bias_correction": config.bias_correction and group.get("bias_correction", True),
        }


def _unsupported(groups: Iterable[Mapping[str, Any]]) -> str | None:
    if any(group.get("amsgrad") for group in groups):
        return "lamb has no form with Adam's amsgrad=True. Turn one of them off."
    return None

"""Deep gradient compression."""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import torch

from metaopt.errors import StrategyError
from metaopt.plugin import (
    Context,
    FeedbackCompressor,
    Param,
    Refusal,
    Shard,
    average_tensors,
    gather_tensors,
    option,
    register,
)


@register
class Dgc(FeedbackCompressor):
    """Each rank applies SGD's momentum by itself, and sends only the largest entries of the result.

        u ← momentum·u + g + weight_decay·w,  and  v ← v + u
        send the largest 1 − sparsity of v, and zero them in v and u
        w ← w − lr·(mean over ranks of what was sent)

    Small tensors, and all of them before `rampup_begin_step`, get SGD's usual update.

        strategy.dgc = True
        strategy.dgc_configs = {"rampup_step": 400, "sparsity": [0.75, 0.9375, 0.984, 0.999]}

    Lin et al., "Deep Gradient Compression: Reducing the Communication Bandwidth for Distributed
    Training".
    """

    name = "dgc"
    order = 2
    black_list = {"rule"}
    clash_reason = "dgc applies the momentum before it sends, so no other rule can follow."

    @dataclass
    class Config:
        rampup_begin_step: int = option(0, "Updates before compression begins.", at_least=0)
        rampup_step: int = option(1, "Updates over which it goes through sparsity.", at_least=1)
        sparsity: list[float] = option([0.999], "Shares of the entries that are not sent, in turn.")
        min_numel: int = option(16384, "Smaller tensors are sent whole.", at_least=1)

        def __post_init__(self) -> None:
            if not (self.sparsity and all(0 <= share < 1 for share in self.sparsity)):
                raise ValueError("sparsity needs one or more numbers from 0 to below 1.")

    config: Config
    _sparse: Set[Param] = frozenset()
    """Those whose gradient in this window has SGD's momentum and decay in it already."""

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        for found in context.optimizer_classes:
            if found is not torch.optim.SGD:
                return Refusal(
                    f"dgc reorders SGD's momentum and has no form for {found.__name__}. "
                    "Use torch.optim.SGD, or powersgd."
                )
        if problem := _unsupported(context.groups):
            return Refusal(problem)
        return super().can_apply(context)

    def is_active(self) -> bool:
        return self.job.updates >= self.config.rampup_begin_step

    def compress(
        self, gradients: Mapping[Param, torch.Tensor]
    ) -> dict[Param, dict[str, torch.Tensor]]:
        config, group = self.config, self.job.topology.collectives("data")
        if problem := _unsupported(self.job.param_groups):
            raise StrategyError(problem)
        stage = (self.job.updates - config.rampup_begin_step) * len(config.sparsity)
        sparsity = config.sparsity[min(stage // config.rampup_step, len(config.sparsity) - 1)]
        large = {param: g for param, g in gradients.items() if param.numel >= config.min_numel}
        average_tensors(group, [g for param, g in gradients.items() if param not in large])

        before = self._first_memory([param for param in large if param.name not in self.memory])
        memory, values, places = {}, [], []
        for param, g in large.items():
            u, v = _accumulate(param, g, **(before.get(param) or self.memory[param.name]))
            top = v.abs().topk(_entries(param.numel, sparsity), sorted=False).indices
            values.append(v[top])
            places.append(top.int() if param.numel < 2**31 else top)
            memory[param] = {"u": u.index_fill_(0, top, 0), "v": v.index_fill_(0, top, 0)}

        heard = gather_tensors(group, values + places)
        for g, rows, tops in zip(large.values(), heard, heard[len(large) :], strict=False):
            total = g.new_zeros(g.numel())
            # In rank order, so that all ranks get the same bits.
            for row, top in zip(rows, tops, strict=True):
                total.index_add_(0, top, row / group.size)
            g.copy_(total.view(g.shape))
        self._sparse = set(large)
        return memory

    def _first_memory(self, params: list[Param]) -> dict[Param, dict[str, torch.Tensor]]:
        """Collective. u carries on from SGD's momentum, of which a rank may hold only a part."""
        momenta = {
            shard: shard.state["momentum_buffer"]
            for shard in self.job.shards
            if shard.param in params and shard.state.get("momentum_buffer") is not None
        }
        flats = [whole.reshape(-1) for whole in self.job.join(momenta, params)]
        return {s: {"u": u, "v": torch.zeros_like(u)} for s, u in zip(params, flats, strict=True)}

    def update_shards(self, shards: list[Shard]) -> list[Shard]:
        if not self.is_active():
            return shards
        for shard in shards:
            if shard.param in self._sparse:
                shard.weight.sub_(shard.gradient, alpha=float(shard.group["lr"]))
                shard.param.optimizer.state.pop(shard.param.tensor, None)
        return [shard for shard in shards if shard.param not in self._sparse]


def _accumulate(
    param: Param, gradient: torch.Tensor, u: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """New tensors, since the update may yet be skipped."""
    group = param.group
    g = gradient.add(param.tensor, alpha=float(group["weight_decay"])).reshape(-1)
    if group["nesterov"]:
        u = (u + g).mul_(group["momentum"])
        return u, g.add_(u).add_(v)
    u = g.add_(u, alpha=group["momentum"])
    return u, v + u


def _entries(size: int, sparsity: float) -> int:
    return max(math.floor(round(size * (1 - sparsity), 6)), 1)  # 1 − 0.9 is a little below 0.1.


def _unsupported(groups: Iterable[Mapping[str, Any]]) -> str | None:
    for group in groups:
        for key in ("dampening", "maximize"):
            if group.get(key):
                return f"dgc has no form with SGD's {key}={group[key]}. Turn one of them off."
    return None

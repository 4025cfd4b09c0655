"""Deep gradient compression."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from metaopt.comm.tensors import average_tensors, gather_tensors
from metaopt.errors import StrategyError
from metaopt.options.typed import option
from metaopt.parameters.table import Slot
from metaopt.plugin.base import Refusal
from metaopt.plugin.context import Context
from metaopt.plugin.footprint import Footprint
from metaopt.plugin.registry import register
from metaopt.plugin.tiers.compression import FeedbackCompressor, Memory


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
        sparsity: list[float] = option([0.999], "Shares of the entries that stay home, in turn.")
        min_numel: int = option(16384, "Smaller tensors are sent whole.", at_least=1)

        def __post_init__(self) -> None:
            if not (self.sparsity and all(0 <= share < 1 for share in self.sparsity)):
                raise ValueError("sparsity needs one or more numbers from 0 to below 1.")

    config: Config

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

    @classmethod
    def estimate(cls, footprint: Footprint, context: Context) -> None:
        config = cls.config_in(context)
        sizes = [s.numel() for s in context.parameter_shapes.values()]
        large = [size for size in sizes if size >= config.min_numel]
        entries = sum(_entries(size, config.sparsity[-1]) for size in large)
        footprint.compress(2 * sum(large), summed=sum(sizes) - sum(large), gathered=2 * entries)
        footprint.state -= footprint.optimizer_state * sum(large) / max(sum(sizes), 1)

    def is_active(self) -> bool:
        return self._run.updates >= self.config.rampup_begin_step

    def compress(self, gradients: Mapping[Slot, torch.Tensor]) -> dict[Slot, Memory]:
        config, optimizers = self.config, self._run.engine.parameters.optimizers
        if problem := _unsupported(group for sgd in optimizers for group in sgd.param_groups):
            raise StrategyError(problem)
        stage = (self._run.updates - config.rampup_begin_step) * len(config.sparsity)
        sparsity = config.sparsity[min(stage // config.rampup_step, len(config.sparsity) - 1)]
        large = {slot: g for slot, g in gradients.items() if slot.size >= config.min_numel}
        average_tensors(self.group, [g for slot, g in gradients.items() if slot not in large])

        before = self._first_memory([slot for slot in large if slot.name not in self.memory])
        memory, values, places = {}, [], []
        for slot, g in large.items():
            u, v = _accumulate(slot, g, **(before.get(slot) or self.memory[slot.name]))
            top = v.abs().topk(_entries(slot.size, sparsity), sorted=False).indices
            values.append(v[top])
            places.append(top.int() if slot.size < 2**31 else top)
            memory[slot] = {"u": u.index_fill_(0, top, 0), "v": v.index_fill_(0, top, 0)}

        heard = gather_tensors(self.group, values + places)
        for g, rows, tops in zip(large.values(), heard, heard[len(large) :], strict=False):
            total = g.new_zeros(g.numel())
            for row, top in zip(
                rows, tops, strict=True
            ):  # In rank order, so all get the same bits.
                total.index_add_(0, top, row / self.group.size)
            g.copy_(total.view(g.shape))
        return memory

    def _first_memory(self, slots: list[Slot]) -> dict[Slot, Memory]:
        """Collective. u carries on from SGD's momentum, of which a rank may hold only a part."""
        momenta = {
            shard: shard.state["momentum_buffer"]
            for shard in self._run.engine.shards
            if shard.slot in slots and shard.state.get("momentum_buffer") is not None
        }
        flats = [whole.reshape(-1) for whole in self._run.engine.join(momenta, slots)]
        return {s: {"u": u, "v": torch.zeros_like(u)} for s, u in zip(slots, flats, strict=True)}

    def step(self) -> None:
        sparse = list(self._pending)
        self._gradient().finished.update(sparse)
        super().step()
        for slot in sparse if self.outcome.applied else ():
            slot.optimizer.state.pop(slot.parameter, None)


def _accumulate(
    slot: Slot, gradient: torch.Tensor, u: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """New tensors, since the update may yet be skipped."""
    group = slot.optimizer.param_groups[slot.group_index]
    g = gradient.add(slot.parameter, alpha=float(group["weight_decay"])).reshape(-1)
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

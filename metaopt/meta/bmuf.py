"""Blockwise model-update filtering."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from metaopt.meta import option_docs
from metaopt.optim.eight_bit import has_eight_bit_state
from metaopt.optim.norms import widened
from metaopt.plugin import (
    AnchoredReplicaTier,
    Context,
    Group,
    Refusal,
    Shard,
    broadcast_tensors,
    option,
    persistent_buffers,
    register,
    sum_tensors,
)


@register
class Bmuf(AnchoredReplicaTier):
    """Replicas train apart for a block of windows, then take one momentum step together.

        s ← block_momentum·s + block_lr·(a − mean over replicas of w)
        w ← a − s,  and with use_nbm also  w ← w − block_momentum·s
        a ← w

    Floating buffers are averaged at the same time. Skipped windows count, so all replicas meet
    at the same moment.

        strategy.bmuf = True
        strategy.bmuf_configs = {"global_sync_iter": 50, "replica_size": "node"}

    Chen and Huo, "Scalable Training of Deep Learning Machines by Incremental Block Training with
    Intra-block Parallel Optimization and Blockwise Model-Update Filtering".
    """

    name = "bmuf"
    order = 0

    @dataclass
    class Config:
        global_sync_iter: int = option(50, "Windows in a block.", at_least=1)
        block_momentum: float | None = option(None, "None is 1 − 1/replicas.", at_least=0, below=1)
        block_lr: float = option(1.0, "The rate of the block step.", above=0)
        use_nbm: bool = option(False, "Nesterov's look-ahead after each block step.")
        warmup_iterations: int = option(
            0, "Windows after which all start afresh from replica 0's weights.", at_least=0
        )
        average_sync: bool = option(False, "Average the optimizer's moments when replicas meet.")
        replica_size: int | Literal["node"] = option(1, option_docs.REPLICA_SIZE, at_least=1)
        comm_dtype: Literal["float16", "bfloat16", "int8", "int4"] | None = option(
            None, option_docs.COMM_DTYPE
        )

    config: Config

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if has_eight_bit_state(context.groups) and cls.config_in(context).average_sync:
            return Refusal("average_sync can't average 8-bit state. Turn it off.")
        return super().can_apply(context)

    @classmethod
    def allows_elastic(cls, config: Config) -> bool:
        return not (config.warmup_iterations or config.average_sync)

    @classmethod
    def block_length(cls, config: Config) -> int:
        return config.global_sync_iter

    def outer_step(self, drift: torch.Tensor, velocity: torch.Tensor) -> tuple[torch.Tensor, float]:
        config, momentum = self.config, self.config.block_momentum
        if momentum is None:
            momentum = 1 - 1 / self.job.topology.size("replica")
        velocity.mul_(momentum).add_(drift, alpha=config.block_lr)
        return velocity, 1 + momentum if config.use_nbm else 1

    def setup(self) -> None:
        super().setup()
        self._warming_up = self.config.warmup_iterations > 0
        self._first_state: dict[str, dict[str, Any]] = {}
        self._known: set[str] = set()
        self._note_first_state()

    def step(self) -> None:
        self._note_first_state()
        super().step()

    def block_ends(self) -> bool:
        if self._warming_up:
            return self.windows >= self.config.warmup_iterations
        return super().block_ends()

    def meet(self) -> None:
        if self._warming_up and self.block_ends():
            self._end_warm_up()
        else:
            super().meet()
        if self.config.average_sync:
            _average_state(self.job.topology.collectives("replica"), self.shards())

    def _end_warm_up(self) -> None:
        shards = self.shards()
        buffers = list(persistent_buffers(self.model).values())
        broadcast_tensors(self.job.topology.collectives("replica"), [s.weight for s in shards])
        broadcast_tensors(self.job.topology.collectives("replica", "data"), buffers)
        self.end_block()
        if not self.config.average_sync:
            for shard in shards:
                shard.state.clear()
                shard.state.update(self._first_state.pop(shard.name, {}))
            self.job.fit_state()  # It may have been saved under another sharding.
        self._warming_up, self._first_state = False, {}

    def _note_first_state(self) -> None:
        """Some optimizers have state before their first step, to which the warm-up goes back."""
        if self._warming_up and not self.config.average_sync:
            new = [shard for shard in self.shards() if shard.name not in self._known]
            self._first_state |= {s.name: copy.deepcopy(s.state) for s in new if s.state}
            self._known.update(shard.name for shard in new)

    def state_dict(self) -> dict[str, Any]:
        own = {"warming_up": self._warming_up, "first_state": self._first_state}
        return super().state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._warming_up = state["warming_up"]
        self._first_state = copy.deepcopy(state["first_state"])
        self._known = {shard.name for shard in self.shards()}


def _average_state(replicas: Group, shards: Sequence[Shard]) -> None:
    """Collective. Average the optimizer's per-element state over the replicas that have it."""
    own = {
        (shard.name, key): value
        for shard in shards
        for key, value in shard.state.items()
        if key != "step"  # For a 0-dim parameter, its shape gives no clue.
        and isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.shape in (shard.weight.shape, shard.shape)
    }
    # A replica that never used a parameter has no state for it.
    offers = replicas.gather_objects({key: (v.shape, v.dtype) for key, v in own.items()})
    sums = {
        key: torch.zeros(shape, dtype=widened(dtype), device=replicas.device)
        for key, (shape, dtype) in {k: v for offer in offers for k, v in offer.items()}.items()
    }
    for key, value in own.items():
        sums[key].copy_(value)
    sum_tensors(replicas, list(sums.values()))
    for key, value in own.items():
        value.copy_(sums[key] / sum(key in offer for offer in offers))

"""Blockwise model-update filtering."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from metaopt.comm.tensors import broadcast_tensors, persistent_buffers
from metaopt.options.typed import option
from metaopt.plugin.registry import register
from metaopt.plugin.tiers.block import COMM_DTYPE_DOC, BlockTier
from metaopt.plugin.tiers.replica import REPLICA_SIZE_DOC


@register
class Bmuf(BlockTier):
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
        replica_size: int | Literal["node"] = option(1, REPLICA_SIZE_DOC, at_least=1)
        comm_dtype: Literal["float16", "bfloat16"] | None = option(None, COMM_DTYPE_DOC)

    config: Config

    @classmethod
    def block_length(cls, config: Config) -> int:
        return config.global_sync_iter

    def descent(self, drift: torch.Tensor, velocity: torch.Tensor) -> tuple[torch.Tensor, float]:
        config, momentum = self.config, self.config.block_momentum
        if momentum is None:
            momentum = 1 - 1 / self.replicas.counterparts.size
        velocity.mul_(momentum).add_(drift, alpha=config.block_lr)
        return velocity, 1 + momentum if config.use_nbm else 1

    def setup(self) -> None:
        self._warming_up = self.config.warmup_iterations > 0
        self._first_state: dict[str, dict[str, Any]] = {}
        super().setup()

    def _after_window(self) -> None:
        if not self._warming_up:
            super()._after_window()
        elif self.windows >= self.config.warmup_iterations:
            self.meet()
            self._end_warm_up()

    def _block_step(self) -> None:
        super()._block_step()
        if self.config.average_sync:
            self.replicas.average_state(self.shards())

    def _end_warm_up(self) -> None:
        shards = self.shards()
        self.replicas.adopt_first(shards)
        self.publish()
        broadcast_tensors(self.replicas.everyone, list(persistent_buffers(self.model).values()))
        self._restart({shard.name for shard in shards})
        if self.config.average_sync:
            self.replicas.average_state(shards)
        else:
            for shard in shards:
                shard.state.clear()
                shard.state.update(self._first_state.pop(shard.name, {}))
            self._run.engine.fit_state()  # It may have been saved under another sharding.
        self._warming_up, self._first_state = False, {}
        self._thawed.clear()

    def _anchor_newcomers(self) -> None:
        if self._warming_up and not self.config.average_sync:
            newcomers = self.shards()[self._anchored :]
            self._first_state |= {s.name: copy.deepcopy(s.state) for s in newcomers if s.state}
        super()._anchor_newcomers()

    def state_dict(self) -> dict[str, Any]:
        own = {"warming_up": self._warming_up, "first_state": self._first_state}
        return super().state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._warming_up = state["warming_up"]
        self._first_state = copy.deepcopy(state["first_state"])

"""Blockwise model-update filtering."""

import copy
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, Literal

import torch

from metaopt.comm.tensors import average_buffers, broadcast_tensors, persistent_buffers
from metaopt.engines.replicas import Bundle
from metaopt.engines.shard import Piece
from metaopt.meta.replica import REPLICA_SIZE_DOC, ReplicaTier
from metaopt.options import option
from metaopt.registry import register


@dataclass
class _Filter:
    """This rank's share of a bundle's anchor and block velocity."""

    bundle: Bundle
    anchor: torch.Tensor
    velocity: torch.Tensor


@register
class Bmuf(ReplicaTier):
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

    config: Config

    def setup(self) -> None:
        super().setup()
        self._filters: list[_Filter] = []
        self._warming_up = self.config.warmup_iterations > 0
        self._first_state: dict[str, dict[str, Any]] = {}
        self._thawed: set[str] = set()
        """The parameters that were not frozen throughout this block."""
        self._anchor_newcomers()

    def step(self) -> None:
        self._anchor_newcomers()
        self._thawed.update(s.name for s in self._run.engine.parameters.slots if s.trainable)
        self.step_apart()
        if self._warming_up:
            if self.windows >= self.config.warmup_iterations:
                self.meet()
                self._end_warm_up()
        elif self.windows % self.config.global_sync_iter == 0:
            self.meet()
            self._block_step()

    def synchronize(self) -> None:
        self._anchor_newcomers()
        self.meet()
        self.inner.synchronize()
        if self._thawed:
            self._block_step()
        else:  # With no window since the last one, a block step would move by momentum alone.
            average_buffers(self.replicas.everyone, self.model)

    def weights_loaded(self, names: Set[str]) -> None:
        self._restart(names)

    def _block_step(self) -> None:
        config, momentum = self.config, self.config.block_momentum
        if momentum is None:
            momentum = 1 - 1 / self.replicas.counterparts.size
        self._restart({shard.name for shard in self.shards()} - self._thawed)
        for each in self._filters:
            block_gradient = each.anchor - each.bundle.mean_share()
            each.velocity.mul_(momentum).add_(block_gradient, alpha=config.block_lr)
            each.anchor.sub_(each.velocity, alpha=1 + momentum if config.use_nbm else 1)
            each.bundle.spread(each.anchor, self._thawed)
        self.publish()
        average_buffers(self.replicas.everyone, self.model)
        if config.average_sync:
            self.replicas.average_state(self.shards())
        self._thawed.clear()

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

    def _restart(self, names: Set[str]) -> None:
        """a ← w and s ← 0, for these parameters."""
        for each in self._filters:
            if any(shard.name in names for shard in each.bundle.shards):
                mask = each.bundle.mask(names)
                torch.where(mask, each.bundle.share(), each.anchor, out=each.anchor)
                each.velocity.masked_fill_(mask, 0)

    def _anchor_newcomers(self) -> None:
        """Parameters that were added or unfrozen come last, and have not been updated yet."""
        newcomers = self.shards()[sum(len(each.bundle.shards) for each in self._filters) :]
        for bundle in self.replicas.bundle(newcomers):
            anchor = bundle.share()
            self._filters.append(_Filter(bundle, anchor, torch.zeros_like(anchor)))
        if self._warming_up and not self.config.average_sync:
            self._first_state |= {s.name: copy.deepcopy(s.state) for s in newcomers if s.state}

    def pieces(self) -> list[Piece]:
        self._anchor_newcomers()
        return [
            piece
            for each in self._filters
            for key, share in (("anchor", each.anchor), ("velocity", each.velocity))
            for piece in each.bundle.pieces(key, share)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            "warming_up": self._warming_up,
            "first_state": self._first_state,
            "thawed": sorted(self._thawed),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._warming_up, self._thawed = state["warming_up"], set(state["thawed"])
        self._first_state = copy.deepcopy(state["first_state"])

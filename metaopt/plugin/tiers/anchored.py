"""The base class of replica members that step from the weights at which the replicas last met."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

import torch

from metaopt.parameters.shard import Piece, Shard
from metaopt.plugin.context import Context
from metaopt.plugin.footprint import Footprint
from metaopt.plugin.tiers.anchor import Anchor
from metaopt.plugin.tiers.bundle import make_bundles
from metaopt.plugin.tiers.replica import ReplicaTier


class AnchoredReplicaTier(ReplicaTier):
    """At each meeting, all replicas take one outer step from their common *anchor*.

    Override `block_length` and `outer_step`. The anchor and its velocity are divided among all
    ranks. A `comm_dtype` in its `Config` names a half-precision dtype for what is sent.
    """

    keeps_velocity = True
    """Whether `outer_step` is given a velocity."""

    @classmethod
    def block_length(cls, config: Any) -> int:
        """The number of windows in a block."""
        raise NotImplementedError

    def block_ends(self) -> bool:
        return self.windows % self.block_length(self.config) == 0

    def outer_step(self, drift: torch.Tensor, velocity: torch.Tensor) -> tuple[torch.Tensor, float]:
        """From a − mean of w, a direction and a rate: a ← a − rate·direction. By default, the mean.

        It may change both arguments, which are flat. Without `keeps_velocity`, `velocity` is empty.
        """
        return drift, 1.0

    def restart(self, names: Set[str]) -> None:
        """For these parameters, make the weights the anchor, and the velocity 0."""
        for anchor in self._current_anchors():
            anchor.restart(names)

    @classmethod
    def estimate(cls, footprint: Footprint, context: Context) -> None:
        config = cls.config_in(context)
        is_half = getattr(config, "comm_dtype", None) is not None
        footprint.add_block_steps(cls.block_length(config), cls.keeps_velocity, is_half)

    def setup(self) -> None:
        self._anchors: list[Anchor] = []
        self._anchored: list[Shard] = []
        self._trained: set[str] = set()
        """The parameters that were not frozen throughout this block."""
        self._current_anchors()

    def step(self) -> None:
        self._current_anchors()
        self._trained.update(param.name for param in self.job.params if param.trainable)
        super().step()

    def meet(self) -> None:
        if self._trained:  # With no window since the last meeting, only momentum would move them.
            self.restart({shard.name for shard in self.shards()} - self._trained)
            for anchor in self._anchors:
                anchor.move(*self.outer_step(anchor.drift(), anchor.velocity), self._trained)
            self._trained.clear()

    def end_block(self) -> None:
        """For a `meet` that has made the weights agree in its own way: go on from them."""
        self.restart({shard.name for shard in self.shards()})
        self._trained.clear()

    def weights_loaded(self, names: Set[str]) -> None:
        self.restart(names)

    def _current_anchors(self) -> list[Anchor]:
        """Parameters that were added or unfrozen come last, and have not been updated yet."""
        shards = self.shards()
        if shards != self._anchored:
            if shards[: len(self._anchored)] != self._anchored:  # A load has replaced them.
                self._anchors, self._anchored = [], []
            dtype = getattr(torch, getattr(self.config, "comm_dtype", None) or "", None)
            for bundle in make_bundles(shards[len(self._anchored) :], self._job):
                self._anchors.append(Anchor(bundle, self.keeps_velocity, dtype))
            self._anchored = shards
        return self._anchors

    def pieces(self) -> list[Piece]:
        return [piece for anchor in self._current_anchors() for piece in anchor.pieces()]

    def state_dict(self) -> dict[str, Any]:
        return {"thawed": sorted(self._trained)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._trained = set(state["thawed"])
        for anchor in self._anchors:
            anchor.note_load()

"""What the members of the `replica` tier do when their replicas meet."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

import torch

from metaopt.comm.meter import span
from metaopt.comm.tensors import average_buffers
from metaopt.parameters.shard import Piece
from metaopt.plugin.context import Context
from metaopt.plugin.footprint import Footprint
from metaopt.plugin.tiers.anchor import Anchor
from metaopt.plugin.tiers.replica import ReplicaTier

COMM_DTYPE_DOC = (
    "Send the block's change in half precision. Each replica then keeps a whole anchor."
)


class BlockTier(ReplicaTier):
    """Replicas train apart for a block of windows, then all move from their common anchor.

    Its `Config` has a `replica_size` and a `comm_dtype`. Skipped windows count, so all replicas
    meet at the same moment. Floating buffers are averaged at each meeting.
    """

    keeps_velocity = True

    @classmethod
    def block_length(cls, config: Any) -> int:
        """In windows."""
        raise NotImplementedError

    def block_ends(self) -> bool:
        """Whether the window that has just closed is the last of its block."""
        return self.windows % self.block_length(self.config) == 0

    def descent(self, drift: torch.Tensor, velocity: torch.Tensor) -> tuple[torch.Tensor, float]:
        """From a − mean of w, a direction and a rate: a ← a − rate·direction. By default, the mean.

        It may change both arguments. Without `keeps_velocity`, `velocity` is empty.
        """
        return drift, 1.0

    @classmethod
    def estimate(cls, footprint: Footprint, context: Context) -> None:
        config = cls.config_in(context)
        footprint.add_block_steps(cls.block_length(config), cls.keeps_velocity, config.comm_dtype)

    def setup(self) -> None:
        super().setup()
        self._anchors: list[Anchor] = []
        self._anchored = 0
        self._thawed: set[str] = set()
        """The parameters that were not frozen throughout this block."""
        self._anchor_newcomers()

    def step(self) -> None:
        self._anchor_newcomers()
        self._thawed.update(s.name for s in self._run.engine.parameters.slots if s.trainable)
        self.step_apart()
        self._after_window()

    def _after_window(self) -> None:
        if self.block_ends():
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
        self._restart({shard.name for shard in self.shards()} - self._thawed)
        with span("block_step"):
            for anchor in self._anchors:
                anchor.move(*self.descent(anchor.drift(), anchor.velocity), self._thawed)
            self.publish()
            average_buffers(self.replicas.everyone, self.model)
        self._thawed.clear()

    def _restart(self, names: Set[str]) -> None:
        for anchor in self._anchors:
            anchor.restart(names)

    def _anchor_newcomers(self) -> None:
        """Parameters that were added or unfrozen come last, and have not been updated yet."""
        shards, wire = self.shards(), getattr(torch, self.config.comm_dtype or "", None)
        for bundle in self.replicas.bundle(shards[self._anchored :]):
            self._anchors.append(Anchor(bundle, self.keeps_velocity, wire))
        self._anchored = len(shards)

    def pieces(self) -> list[Piece]:
        self._anchor_newcomers()
        return [piece for anchor in self._anchors for piece in anchor.pieces()]

    def state_dict(self) -> dict[str, Any]:
        return {"thawed": sorted(self._thawed)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._thawed = set(state["thawed"])
        for anchor in self._anchors:
            anchor.note_load()

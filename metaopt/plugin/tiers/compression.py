"""What the members of the `compression` tier have in common."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from metaopt.parameters.table import Slot
from metaopt.plugin.base import MetaOptimizer, Refusal
from metaopt.plugin.context import Context
from metaopt.reduce.data_parallel import DataParallelEngine

Memory = dict[str, torch.Tensor]


class CompressionTier(MetaOptimizer):
    """Changes how the gradients of a replica's ranks meet."""

    tier = "compression"
    needs = "elementwise"

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if context.strategy.engine == "deepspeed":
            return Refusal("DeepSpeed does its own sending. Use engine='native'.")
        if context.replica_size == 1:
            return Refusal(f"a replica is one rank, so it sends no gradient. {context.more_ranks}.")
        return True


class FeedbackCompressor(CompressionTier):
    """Sends a part of each rank's gradient, and remembers the rest for later windows.

    What it remembers is unscaled, and changes only with an update that is applied. So it outlives
    a change of loss scale and a skipped window.
    """

    keeps_own_gradient = True

    def is_active(self) -> bool:
        """Whether this window is compressed."""
        raise NotImplementedError

    def compress(self, gradients: Mapping[Slot, torch.Tensor]) -> dict[Slot, Memory]:
        """Collective. Turn each gradient into its mean over ranks, and return what to remember."""
        raise NotImplementedError

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if context.scatters_gradients:
            return Refusal(
                "it compresses each rank's own sum over a window, which no rank has once gradients "
                "are sharded. Use stage 1."
            )
        return super().can_apply(context)

    def setup(self) -> None:
        assert isinstance(self._run.engine, DataParallelEngine)
        self._run.engine.compressor = self
        self.group = self._run.engine.group
        self.memory: dict[str, Memory] = {}
        self._pending: dict[Slot, Memory] = {}

    def reduce(self, gradients: Mapping[Slot, torch.Tensor]) -> None:
        self._pending = self.compress(gradients)

    def step(self) -> None:
        pending, self._pending = self._pending, {}
        self.inner.step()
        if self.outcome.applied:
            self.memory |= {slot.name: memory for slot, memory in pending.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"memory": dict(self.memory)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.memory = {
            name: {key: value.to(self.group.device) for key, value in memory.items()}
            for name, memory in copy.deepcopy(state["memory"]).items()
        }

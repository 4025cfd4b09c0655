"""The base classes of the `compression` tier."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from metaopt.parameters.table import Param
from metaopt.plugin.base import Layer, MetaOptimizer, Refusal
from metaopt.plugin.context import Context
from metaopt.reduce.micro_batch import Compression


class CompressionTier(MetaOptimizer):
    """Changes how gradients are sent, at every stage. Override `encode` and `decode`.

    Each rank divides its weighted sum of gradients by the weight of all ranks, and sends the owner
    of each chunk its encoding. The owner adds up the decoded chunks, its own among them. From
    stage 2 on that happens for each micro-batch, and otherwise for each window.
    """

    tier = "compression"
    needs = "elementwise"

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if not (reducer := context.reducer).compression:
            return Refusal(f"{reducer.name} does its own sending. {reducer.remedy}")
        if context.data_ranks == 1:
            return Refusal(
                f"{context.why_one_rank}, so it sends no gradient. {context.more_ranks}."
            )
        return True

    def is_active(self) -> bool:
        """Whether this window is compressed. All ranks of the replica must answer alike."""
        return True

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        """The message for a flat chunk. Its shape and dtype may depend only on the chunk's."""
        return values

    def decode(self, message: torch.Tensor, numel: int) -> torch.Tensor:
        """The `numel` values that a message stands for."""
        return message

    def _compression(self) -> Compression:
        encodes = type(self).encode is not CompressionTier.encode
        return Compression(codec=self if encodes and self.is_active() else None)


class FeedbackCompressor(CompressionTier):
    """Sends a part of each whole gradient, and remembers the rest. Override `compress`.

    What it remembers is unscaled, and changes only with an update that is applied. So it outlives
    a change of loss scale and a skipped window. It runs up to stage 1.
    """

    keeps_own_gradient = True
    edits_gradient = False

    memory: dict[str, dict[str, torch.Tensor]]
    """What `compress` returned for each parameter's name, as of the last update."""

    def compress(
        self, gradients: Mapping[Param, torch.Tensor]
    ) -> dict[Param, dict[str, torch.Tensor]]:
        """Collective. Turn each gradient into its mean over the data axis, in place.

        Returns what to remember.
        """
        raise NotImplementedError

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if context.scatters_gradients:
            return Refusal(
                "it compresses each rank's own sum over a window, which no rank has once gradients "
                "are sharded. Use stage 1."
            )
        for axis in ("tensor", "expert"):
            if context.axis_size(axis) > 1:
                return Refusal(f"it compresses whole tensors, but the {axis} axis splits them.")
        if context.axis_size("context") > 1:
            return Refusal("it compresses a batch's gradient, but the context axis divides that.")
        return super().can_apply(context)

    def setup(self) -> None:
        self.memory = {}
        self._pending: dict[Param, dict[str, torch.Tensor]] = {}

    def _compression(self) -> Compression:
        return Compression(reduce=self._reduce if self.is_active() else None)

    def _reduce(self, gradients: Mapping[Param, torch.Tensor]) -> None:
        self._pending = self.compress(gradients)

    def step(self) -> None:
        pending, self._pending = self._pending, {}
        self.inner.step()
        if self.outcome.applied:
            self.memory |= {param.name: memory for param, memory in pending.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"memory": dict(self.memory)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.memory = {
            name: {key: value.to(self.job.device) for key, value in memory.items()}
            for name, memory in copy.deepcopy(state["memory"]).items()
        }


def compression_in(stack: Layer) -> Compression:
    """How the open window's gradients are to be sent."""
    layer: Layer | None = stack
    while layer is not None and not isinstance(layer, CompressionTier):
        layer = getattr(layer, "inner", None)
    return Compression() if layer is None else layer._compression()

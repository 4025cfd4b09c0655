"""The part of an open window that other ranks worked out, before a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from metaopt.parameters.shard_set import ShardSet
from metaopt.reduce.reducer import Reduced


class Carried(NamedTuple):
    """It is reduced and unscaled already, so it fits any ranks and any loss scale."""

    weight: float
    sums: Mapping[str, torch.Tensor]
    """By the parameter's name, the flat values of Σ weightᵢ·∇lossᵢ for this rank's shard."""
    used: list[str]
    """The parameters that have a sum on any rank."""

    def added_to(self, reduced: Reduced, shards: ShardSet, factor: float) -> Reduced:
        """The gradient in `reduced`, plus `factor` × the sums."""
        gradients = {shard: g * reduced.factor for shard, g in reduced.gradients.items()}
        for shard in (shard for shard in shards.all if shard.name in self.sums):
            like, dtype = shard.stored, shards.masters.sum_dtype(shard.param)
            flat = self.sums[shard.name].to(like.device, dtype) * factor
            term = flat.as_strided(like.shape, like.stride())
            gradients[shard] = term.add_(gradients[shard]) if shard in gradients else term
        return Reduced(gradients, list(gradients.values()), 1.0)

"""The part of an open window that was reduced before a checkpoint, or for a read of `.grad`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from metaopt import torch_private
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
        """The gradient in `reduced`, whose memory it takes, plus `factor` × the sums."""
        gradients, buffers = dict(reduced.gradients), list(reduced.buffers)
        torch_private.scale_all(buffers, reduced.factor)
        for shard in (shard for shard in shards.all if shard.name in self.sums):
            like, dtype = shard.stored, shards.masters.sum_dtype(shard.param)
            term = (
                self.sums[shard.name].to(like.device, dtype).as_strided(like.shape, like.stride())
            )
            if shard in gradients:
                gradients[shard].add_(term, alpha=factor)
            else:
                buffers.append(gradients.setdefault(shard, term * factor))
        return Reduced(gradients, buffers, 1.0)

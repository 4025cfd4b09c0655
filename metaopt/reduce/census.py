"""The one small all-reduce that closes a window, or precedes a read of its gradient.

No fact that only one rank knows ever decides a collective, so here the ranks share them all.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np
import torch

from metaopt import torch_private
from metaopt.comm.group import Group
from metaopt.parameters.table import Param

_SAME_LOSS = 1e-3
"""Ranks that read one batch may differ by this share of its loss, as GPU kernels can."""


class Census(NamedTuple):
    """One rank's terms, or their sums over the replica."""

    weight: float
    doubts: float = 0.0
    """Whether it has had a fault, or has parameters on which the ranks have yet to agree."""
    drift: float = 0.0
    """A checksum, signed so that equal ones add up to 0."""
    loss_gap: float = 0.0
    loss_size: float = 0.0
    step_hooks: float = 0.0
    """Whether a hook of the user's watches an optimizer's `step`."""
    unweighted: float = 0.0
    """Whether a collective ran in backward that did not get the weight."""
    savers: float = 0.0
    """Whether it has saved its shares of the model."""
    changes: float = 0.0
    """A signed checksum of what the script has done to `.grad`."""
    starts_round: float = 0.0
    """Whether it is about to send its buckets again, for a further backward pass."""
    needs_sum: float = 0.0
    """Whether it needs the reduced gradient before `step`."""
    is_plain: float = 0.0
    """Whether its window has had a plain backward pass."""

    @property
    def losses_differ(self) -> bool:
        return abs(self.loss_gap) > _SAME_LOSS * self.loss_size

    def total(
        self, group: Group, params: Sequence[Param], used: Set[Param], pending: Set[Param]
    ) -> tuple[Census, set[Param], set[Param]]:
        """Collective. The sums, and those of `params` that any rank has used or has pending."""
        own = [*self, *map(used.__contains__, params), *map(pending.__contains__, params)]
        sums = group.all_reduce(torch.from_numpy(np.array(own, dtype=np.float64))).tolist()
        total, flags = Census(*sums[: len(self)]), sums[len(self) :]
        return (
            total if group.has_real_peers else total._replace(**_ONLY_OF_REAL_PEERS),
            set(itertools.compress(params, flags)),
            set(itertools.compress(params, flags[len(params) :])),
        )


_ONLY_OF_REAL_PEERS = dict.fromkeys(["drift", "loss_gap", "unweighted", "savers", "changes"], 0.0)


def loss_terms(
    losses: Sequence[tuple[torch.Tensor | None, float]], same_batch: Group, replica_size: int
) -> tuple[float, float]:
    """Summed over ranks that read the same batch, the first is 0. The second is its scale."""
    if same_batch.size == 1:
        return 0.0, 0.0
    total = sum(weight * (1.0 if x is None else x.item()) for x, weight in losses)
    return total * (1 if same_batch.rank else 1 - same_batch.size), abs(total) / replica_size


def has_user_hooks(optimizer: torch.optim.Optimizer) -> bool:
    modules = (str(getattr(hook, "__module__", "")) for hook in torch_private.step_hooks(optimizer))
    return not all(module.startswith("metaopt.") for module in modules)

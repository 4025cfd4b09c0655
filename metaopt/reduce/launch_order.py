"""Keeps buckets behind the collectives that the model itself calls during backward.

NCCL needs all ranks to launch in one order, across communicators too. When a bucket is complete
depends on which parameters a rank used, so only a place after the model's last collective, such as
a `SyncBatchNorm`'s, is the same on all ranks.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import torch.distributed as dist

from metaopt import torch_private
from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.group import Group


class LaunchOrder:
    """Expects as many such collectives as any backward pass has had so far.

    The first pass has no count to go by, so its buckets wait for its end.

    Args:
        group: The data axis. Only collectives that reach another of its ranks count.
    """

    def __init__(self, group: Group) -> None:
        self._device, self._peers = group.device, set(group.ranks) - {group.ranks[group.rank]}
        self._matters = is_accelerator(group.device) and group.has_real_peers
        self._counted: dict[str, bool] = {}
        self._most = self._at_start = 0
        self._expected = math.inf if self._matters else 0

    @property
    def is_unknown(self) -> bool:
        """Whether buckets wait for the end of backward, for want of a count."""
        return self._expected == math.inf

    def leave_out(self, groups: Collection[Group]) -> None:
        """These are the reducer's own."""
        self._counted |= {group.handle.group_name: False for group in groups if group.size > 1}

    def begin(self) -> None:
        self._at_start = self._launched()

    def may_send(self) -> bool:
        return not self._expected or self._launched() - self._at_start >= self._expected

    def end(self) -> None:
        self._expected = self._most = max(self._most, self._launched() - self._at_start)

    def _launched(self) -> int:
        total = 0
        for handle in torch_private.process_groups() if self._matters else ():
            if (name := handle.group_name) not in self._counted:
                ranks = dist.get_process_group_ranks(handle)
                self._counted[name] = not self._peers.isdisjoint(ranks)
            if self._counted[name]:
                total += torch_private.collective_counter(handle, self._device)()
        return total

"""One process in the place of one rank of a job of any size, on torch's "fake" process group.

That group sends nothing. A reduction leaves this rank's term, and a gather repeats this rank's
part. So the ranks seem to agree on everything, and tensors that travel become meaningless.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from metaopt.comm.group import Group, Transfer

_FEW = 8
"""A sum of at most so many numbers, such as a squared norm, may decide what the step does next."""


def is_rehearsal() -> bool:
    return dist.is_initialized() and dist.Backend.FAKE in dist.get_backend_config()


class RehearsalGroup(Group):
    """Calls the collectives that an accelerator would, among ranks that don't exist."""

    has_real_peers = False

    def start_all_reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> Transfer:
        # Meaningless weights can overflow, and an update that is skipped can't be measured.
        if tensor.is_floating_point() and tensor.numel() <= _FEW:
            tensor.nan_to_num_(1.0, 1.0, -1.0)
        return super().start_all_reduce(tensor, op)

"""What replicas give each other when they meet. It travels while they train on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from metaopt.comm.group import Group


class Message(NamedTuple):
    """Flat tensors, of the same sizes on every replica. The exchange may write to them."""

    summed: Sequence[torch.Tensor] = ()
    gathered: Sequence[torch.Tensor] = ()


class Received(NamedTuple):
    replicas: int
    sums: Sequence[torch.Tensor]
    rows: Sequence[torch.Tensor]
    """For each gathered tensor, one with a row from each replica."""


Exchange = Callable[[], Received | None]
"""Waits, and may be called again. `None` if this replica did not finish the meeting."""


def start_exchange(group: Group, message: Message) -> Exchange:
    """Collective, among replicas that are ranks of one job."""
    transfers = [group.start_all_reduce(tensor) for tensor in message.summed if len(tensor)]
    rows = [tensor.repeat(group.size, 1) for tensor in message.gathered]
    transfers += [group.start_gather_rows(each) for each in rows if each.numel()]

    @functools.cache
    def wait() -> Received:
        for transfer in transfers:
            transfer.wait()
        return Received(group.size, message.summed, rows)

    return wait

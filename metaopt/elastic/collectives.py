"""One rank's part in an exchange with its twins in the other replicas."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from metaopt.comm.exchange import Message, Received
from metaopt.comm.meter import meter
from metaopt.elastic.transport import Server, memory_of


def exchange(
    server: Server,
    name: str,
    twins: Sequence[str],
    place: int,
    message: Message,
    patience: float,
) -> Received:
    """It leaves `message` as it was, to be sent again if a twin is lost.

    Each twin sums one chunk and offers the result, so all end with the same bits.
    """
    count = len(twins)
    chunks = [tensor.tensor_split(count) for tensor in message.summed]
    others = [(place + step) % count for step in range(1, count)]
    for other in others:
        terms = [*(each[other] for each in chunks), *message.gathered]
        server.offer(f"terms-{other}", list(map(memory_of, terms)))
        meter.count(sum(term.nbytes for term in terms))

    sums = [torch.empty_like(tensor) for tensor in message.summed]
    parts = [tensor.tensor_split(count) for tensor in sums]
    own = [part[place].copy_(each[place]) for part, each in zip(parts, chunks, strict=True)]
    rows = [tensor.repeat(count, 1) for tensor in message.gathered]
    terms = [torch.empty_like(total) for total in own]
    for other in others:
        room = list(map(memory_of, [*terms, *(each[other] for each in rows)]))
        server.fetch(twins[other], f"{name}/terms-{place}", room, patience)
        for total, term in zip(own, terms, strict=True):
            total.add_(term)

    # A copy, since a slow twin may still be fetching it when the caller edits the sums.
    server.offer("sums", [memory_of(total.clone()) for total in own])
    for other in others if sums else ():
        room = [memory_of(part[other]) for part in parts]
        server.fetch(twins[other], f"{name}/sums", room, patience)
        meter.count(sum(total.nbytes for total in own))
    return Received(count, sums, rows)

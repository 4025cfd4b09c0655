"""What one rank holds and sends for its weights, whatever the batch."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from metaopt.comm.rehearsal import Collective, Kind

PARTS = ("weights", "gradients", "state", "buffers")
PURPOSES = ("gradients", "weights", "block steps")


class Message(NamedTuple):
    """A `Collective`, with one of `PURPOSES`. Those that are alike compare equal."""

    purpose: str
    kind: Kind
    bytes: float
    ranks: tuple[int, ...]

    @property
    def collective(self) -> Collective:
        return Collective(self.kind, self.bytes, self.ranks)


@dataclass(frozen=True)
class Cost:
    held: Mapping[str, float]
    """Bytes in each of `PARTS`, as an update begins."""
    in_pass: float
    """The most bytes during forward and backward, without activations."""
    messages: Mapping[Message, float]
    """How often each is sent for one update."""

    @property
    def total(self) -> float:
        return sum(self.held.values())

    @classmethod
    def sum(cls, terms: Iterable[tuple[float, Cost]]) -> Cost:
        """Of costs that each come with a factor."""
        held, in_pass = dict.fromkeys(PARTS, 0.0), 0.0
        messages: dict[Message, float] = collections.defaultdict(float)
        for factor, cost in terms:
            in_pass += factor * cost.in_pass
            for part, size in cost.held.items():
                held[part] += factor * size
            for message, count in cost.messages.items():
                messages[message] += factor * count
        return cls(held, in_pass, messages)

    def traffic(self, hosts: Sequence[str], device_type: str) -> dict[str, list[float]]:
        """For each purpose, the bytes that a rank sends inside its node and between nodes."""
        traffic = {purpose: [0.0, 0.0] for purpose in PURPOSES}
        for message, count in self.messages.items():
            sent, between = count * message.collective.sent, _crossing(message, hosts, device_type)
            traffic[message.purpose][0] += sent * (1 - between)
            traffic[message.purpose][1] += sent * between
        return {purpose: sizes for purpose, sizes in traffic.items() if any(sizes)}


def _crossing(message: Message, hosts: Sequence[str], device_type: str) -> float:
    """The share of the bytes that pass between nodes, in the mean over the group's ranks."""
    own = [hosts[rank] for rank in message.ranks]
    if message.kind in ("all_to_all", "send"):
        return 1 - (own.count(own[0]) - 1) / (len(own) - 1)
    if device_type == "cpu" and message.kind != "all_reduce":  # Relays cross each link once.
        return (len(set(own)) - 1) / (len(own) - 1)
    return sum(own[index - 1] != host for index, host in enumerate(own)) / len(own)  # A ring.

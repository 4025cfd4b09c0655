"""What follows from one answer of the lighthouse. All replicas in it conclude the same."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from metaopt.errors import ClusterError

PROTOCOL = 2


@dataclass(frozen=True)
class Report:
    """What a replica tells the others through the lighthouse."""

    name: str
    """Of this life of the replica."""
    number: int
    addresses: list[str]
    """Of its ranks."""
    setup: str
    """A digest of its model, its strategy and its number of ranks."""
    lineage: str
    """The last exchange that it applied, or at first a checksum of its weights."""
    meetings: int = 0
    attendance: int = 0
    """See `Standing`."""
    windows: int = 0
    has_loaded: bool = False
    """Whether its script has replaced the weights since then."""
    purpose: str = ""
    is_patient: bool = False
    """Whether it would rather wait until all replicas have come."""
    received: str | None = None
    """The exchange of which all its ranks have all parts."""
    serves: list[str] = field(default_factory=list)
    """The replicas to which it will offer its state, once that exchange is applied."""
    nonce: str = ""
    protocol: int = PROTOCOL

    @property
    def position(self) -> tuple[Any, ...]:
        return self.setup, self.lineage, self.windows, self.has_loaded, self.purpose


class Quorum:
    """The replica that has come furthest leads. Those in its position are *current*."""

    def __init__(self, data: Iterable[Any]) -> None:
        reports = [Report(**each) for each in data if (each or {}).get("protocol") == PROTOCOL]
        reports.sort(key=lambda report: (report.number, report.name))
        setups = collections.Counter(report.setup for report in reports)
        positions = collections.Counter(report.position for report in reports)
        self.leader = max(
            reports,
            key=lambda r: (
                *(r.windows, r.meetings, not r.has_loaded),
                *(setups[r.setup], positions[r.position]),
            ),
        )
        self.size = len(reports)
        self.admitted = [report for report in reports if report.setup == self.leader.setup]
        self.current = [report for report in reports if report.position == self.leader.position]
        self.behind = [report for report in self.admitted if report not in self.current]
        nonces = "".join(report.nonce for report in reports)
        self.exchange = hashlib.blake2b(nonces.encode(), digest_size=16).hexdigest()
        """Names the one that this quorum begins, unless it has `finished` the last."""
        received = {report.received for report in self.current}
        self.finished = received.pop() if len(received) == 1 else None
        """The exchange to apply, if all current replicas have all of it."""

    def place_of(self, name: str) -> int | None:
        """Among the current replicas."""
        return next((i for i, report in enumerate(self.current) if report.name == name), None)

    def served_by(self, place: int) -> list[str]:
        return [report.name for report in self.behind[place :: len(self.current)]]

    def donor_of(self, name: str) -> Report | None:
        donors = (report for report in self.current if self.finished and name in report.serves)
        return next(donors, None)

    def require_own_number(self, own: Report) -> None:
        """A replica that has finished an exchange is alive, so it is not an earlier life."""
        first = next((report for report in self.current if report.number == own.number), own)
        if self.finished and first.name != own.name:
            raise ClusterError(
                f"Replica {own.number} is running already, at {first.addresses[0]}. Give each "
                "replica a number of its own."
            )

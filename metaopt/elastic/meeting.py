"""One meeting of whichever replicas are alive.

It takes two quorums. The first says who exchanges. At the second, each reports whether all its
ranks have received everything. If all have, they apply it, and otherwise they exchange again. So no
replica applies a part, and one that misses the second quorum is behind at the next.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, TypeVar

from metaopt.comm.agreement import together
from metaopt.comm.exchange import Message, Received
from metaopt.comm.group import Group
from metaopt.elastic.collectives import exchange
from metaopt.elastic.lighthouse import Client
from metaopt.elastic.quorum import Quorum, Report
from metaopt.elastic.snapshot import fetch_state
from metaopt.elastic.transport import PeerLost, Server
from metaopt.errors import ClusterError

Result = TypeVar("Result")

START = "start"
"""The purpose of a replica's first meeting."""
GATHERING_SECONDS = 10.0
"""For which a new job waits for all its replicas, before it starts with those that are there."""


class Ending(NamedTuple):
    quorum: Quorum
    """The last of the meeting."""
    counted: list[int]
    """The replicas in the exchange, if this one was."""
    received: Received | None = None
    state: Any = None
    """A donor's, if this replica was behind."""


@dataclass
class Meetings:
    """Its methods are collective over the replica."""

    group: Group
    server: Server
    client: Client | None
    """On the first rank."""
    setup: Mapping[str, str]
    """Facts that every replica must have alike."""
    replicas: int
    min_replicas: int
    timeout: float
    """Seconds to wait for enough replicas, or for an exchange that works."""
    longest_wait: float
    """Seconds to wait for replicas that are known to be at work."""

    def ask(self, own: Report) -> Quorum:
        """Wait for a quorum of enough replicas."""
        return self.on_first(lambda: self._ask(own))

    def run(self, own: Report, quorum: Quorum, message: Message, can_serve: bool) -> Ending:
        """From the first quorum on."""
        failing_since = None
        while True:
            if (place := quorum.place_of(own.name)) is None:
                if (donor := quorum.donor_of(own.name)) is not None:
                    state, problem = self.attempt(self._fetch_state, quorum, donor)
                    if not problem:
                        return Ending(quorum, [], state=state)
                quorum = self.ask(own)
                continue
            first, began = quorum, time.monotonic()
            received, problem = self.attempt(self._exchange, first, place, message)
            serves = first.served_by(place) if can_serve else []
            done = None if problem else first.exchange
            quorum = self.ask(replace(own, received=done, serves=serves))
            if quorum.finished == first.exchange and quorum.place_of(own.name) is not None:
                return Ending(quorum, [report.number for report in first.current], received)
            failing_since = failing_since or time.monotonic()
            if self.group.largest([began - failing_since > self.timeout])[0]:
                raise ClusterError(
                    f"The replicas reach the lighthouse, but for {self.timeout:g} seconds have not "
                    f"reached each other: {problem or 'another one gets no answer'}."
                )

    def on_first(self, call: Callable[[], Result]) -> Result:
        """The first rank makes the call, and all get its result or its error."""
        with together(self.group):
            result = call() if self.group.rank == 0 else None
        return self.group.gather_objects(result)[0]  # type: ignore[no-any-return]

    def attempt(self, call: Callable[..., Result], *args: Any) -> tuple[Result | None, str]:
        """Returns this rank's result, and what went wrong on any rank."""
        result, problem = None, ""
        try:
            result = call(*args)
        except PeerLost as error:
            problem = str(error)
        return result, max(self.group.gather_objects(problem))

    def _ask(self, own: Report) -> Quorum:
        assert self.client is not None
        start = time.monotonic()
        while True:
            waited = time.monotonic() - start
            is_patient = own.purpose == START and waited < min(GATHERING_SECONDS, self.timeout / 2)
            own = replace(own, nonce=secrets.token_hex(16), is_patient=is_patient)
            quorum = Quorum(self.client.quorum(asdict(own), self.longest_wait))
            gathers = all(r.is_patient and not r.received for r in quorum.admitted)
            if own.setup != quorum.leader.setup:
                if not gathers or quorum.size >= self.replicas:
                    raise self._refusal(own, quorum.leader)
                time.sleep(0.05)  # Those that are yet to come may outnumber the leader's side.
                continue
            quorum.require_own_number(own)
            count = len(quorum.admitted)
            if count >= (self.replicas if gathers else self.min_replicas):
                return quorum
            if count < self.min_replicas and time.monotonic() - start > self.timeout:
                raise ClusterError(
                    f"For {self.timeout:g} seconds only {count} of the replicas have been alive, "
                    f"but min_replicas is {self.min_replicas}."
                )
            time.sleep(0.05)

    def _refusal(self, own: Report, leader: Report) -> ClusterError:
        difference = "its model, its optimizer or its strategy"
        if theirs := self.server.read_json(leader.addresses[0], "setup"):
            ours = self.setup
            key = next(key for key in {**theirs, **ours} if theirs.get(key) != ours.get(key))
            difference = f"{key}: {ours.get(key, 'none')} here, {theirs.get(key, 'none')} there"
        return ClusterError(
            f"Replica {own.number} is refused, since it differs from replica {leader.number} in "
            f"{difference}. The others go on without it."
        )

    def _exchange(self, quorum: Quorum, place: int, message: Message) -> Received:
        twins = [report.addresses[self.group.rank] for report in quorum.current]
        self.server.open(quorum.exchange)
        try:
            return exchange(self.server, quorum.exchange, twins, place, message, self.longest_wait)
        except PeerLost:
            self.server.give_up()
            raise

    def _fetch_state(self, quorum: Quorum, donor: Report) -> Any:
        address = donor.addresses[self.group.rank]
        return fetch_state(self.server, address, str(quorum.finished), self.longest_wait)

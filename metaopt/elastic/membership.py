"""One replica's place among the others: where it stands, and the meeting that is under way."""

from __future__ import annotations

import hashlib
import json
import secrets
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from metaopt.cluster.seat import Seat
from metaopt.comm.agreement import together
from metaopt.comm.exchange import Exchange, Message, Received
from metaopt.comm.faults import LostContact
from metaopt.comm.group import Group
from metaopt.comm.meter import meter
from metaopt.elastic.lighthouse import Client
from metaopt.elastic.meeting import START, Meetings
from metaopt.elastic.quorum import Quorum, Report
from metaopt.elastic.snapshot import offer_state
from metaopt.elastic.transport import Server
from metaopt.errors import ClusterError

LONGEST_SILENCE = 10.0


class Membership:
    """Collective over the replica, whose `group` is for this object alone. See `Meetings`."""

    def __init__(
        self,
        seat: Seat,
        group: Group,
        setup: Mapping[str, str],
        *,
        min_replicas: int,
        timeout: float,
        longest_wait: float,
    ) -> None:
        name = group.gather_objects(f"{seat.replica}-{secrets.token_hex(8)}")[0]
        text = json.dumps(dict(setup), sort_keys=True).encode()
        with together(group):
            client = Client(seat.lighthouse, name, timeout) if group.rank == 0 else None
            server = Server(seat.lighthouse, text, silence=min(LONGEST_SILENCE, timeout / 4))
        self._meetings = Meetings(
            group, server, client, setup, seat.replicas, min_replicas, timeout, longest_wait
        )
        addresses, digest = group.gather_objects(server.address), hashlib.sha256(text).hexdigest()
        self.report = Report(name, seat.replica, addresses, digest, lineage="")
        self.job = hashlib.sha256(seat.lighthouse.encode() + text).hexdigest()[:16]
        """Tells this job's checkpoints from another's."""
        self.counted: list[int] = []
        """The replicas in the last exchange. Before the first, those in the first quorum."""
        self.is_donor = False
        """Whether a replica waits for `offer_state`."""
        self.donor: Report | None = None
        """The replica from which this one last took its state."""
        self._live: list[Report] = []
        self._state: Any = None
        self._error: ClusterError | None = None
        self._executor = ThreadPoolExecutor(1, "metaopt-meeting")
        self._in_flight: Future[Received | None] | None = None

    def join(self, checksum: int) -> None:
        """Collective. If the others have begun, or have other weights, there is a state to take."""
        lineage = str(hash(tuple(self._meetings.group.gather_objects(checksum))))
        self.report = replace(self.report, lineage=lineage)
        self.start(START, 0, Message(), at_once=True)
        self.counted = [report.number for report in self._live]

    def start(self, purpose: str, windows: int, message: Message, at_once: bool) -> Exchange:
        """Collective. Begin the one meeting of a step. All replicas must have one `purpose`."""
        self._wait()
        self._in_flight, error, self._error = None, self._error, None
        if error is not None:
            raise error
        if self._state is not None:
            return lambda: None
        device = next((tensor.device for part in message for tensor in part), None)
        message = Message(*([tensor.cpu() for tensor in part] for part in message))
        self.report = replace(self.report, windows=windows, purpose=purpose)
        quorum = self._meetings.ask(self.report)
        if at_once or quorum.behind:  # A donor needs its whole state at the end of this step.
            received = _moved(self._meet(quorum, message, can_serve=True), device)
            return lambda: received
        future = self._in_flight = self._executor.submit(self._meet_meanwhile, quorum, message)
        return lambda: _moved(_result_of(future), device)

    def note_load(self) -> None:
        """The script has replaced the weights. Unless all replicas' have, this one is behind."""
        self._wait()
        self.report = replace(self.report, has_loaded=True)

    def offer_state(self, state: Any) -> None:
        self.is_donor = False
        offer_state(self._meetings.server, {"job": self.job, "state": state})

    def take_state(self) -> Any:
        """What a donor has sent. All ranks get it in the same step, that of a `start`."""
        if self._in_flight is not None or self._state is None:
            return None
        sent, self._state = self._state, None
        self.job = sent["job"]
        return sent["state"]

    def is_lowest(self) -> bool:
        """Collective. Whether none of the last quorum is alive and has a lower number."""
        self._wait()
        lower = [each.addresses[0] for each in self._live if each.number < self.report.number]
        return self._meetings.on_first(lambda: not any(map(self._meetings.server.is_alive, lower)))

    def close(self) -> None:
        self._executor.shutdown()
        self._meetings.server.close()
        if self._meetings.client is not None:
            self._meetings.client.close()
        self._error = ClusterError("A later compose has taken this optimizer's place as a replica.")

    def _wait(self) -> None:
        if self._in_flight is not None:
            _result_of(self._in_flight)

    def _meet(self, quorum: Quorum, message: Message, can_serve: bool) -> Received | None:
        ending = self._meetings.run(self.report, quorum, message, can_serve)
        last, meetings = ending.quorum, ending.quorum.leader.meetings + 1
        self.report = replace(
            self.report, lineage=str(last.finished), meetings=meetings, has_loaded=False
        )
        self._live, self._state = last.admitted, ending.state
        if (place := last.place_of(self.report.name)) is None:
            self.donor = last.donor_of(self.report.name)
        else:
            self.counted = ending.counted
            self.is_donor = any(each.name in last.current[place].serves for each in last.behind)
        return ending.received

    def _meet_meanwhile(self, quorum: Quorum, message: Message) -> Received | None:
        """An error waits for the next `start`, where all ranks raise it."""
        try:
            return self._meet(quorum, message, can_serve=False)
        except LostContact:
            raise
        except ClusterError as error:
            self._error = error
            return None


def _result_of(future: Future[Received | None]) -> Received | None:
    start = time.perf_counter()
    received = future.result()
    meter.seconds_waiting += time.perf_counter() - start
    return received


def _moved(received: Received | None, device: torch.device | None) -> Received | None:
    if received is None:
        return None
    count, *parts = received
    return Received(count, *([tensor.to(device) for tensor in part] for part in parts))

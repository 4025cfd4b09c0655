"""One replica's place among the others: where it stands, and the meeting that is under way."""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from metaopt.cluster.seat import Seat
from metaopt.comm.agreement import together
from metaopt.comm.exchange import Exchange, Message, Received
from metaopt.comm.faults import LostContact
from metaopt.comm.group import Group
from metaopt.comm.meter import Waiting
from metaopt.elastic.lighthouse import Client
from metaopt.elastic.meeting import START, Meetings
from metaopt.elastic.quorum import Quorum, Report
from metaopt.elastic.snapshot import offer_state
from metaopt.elastic.standing import Standing, Superseded
from metaopt.elastic.transport import Server
from metaopt.errors import CheckpointError, ClusterError
from metaopt.options.job_key import VARIABLE

LONGEST_SILENCE = 10.0


class Status(NamedTuple):
    """What a replica tells a peer that asks."""

    standing: Standing
    point: list[int]
    """The meetings that it has begun, its exports since then, and whether the last has ended."""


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
            client = Client(seat.lighthouse, seat.key, name, timeout) if group.rank == 0 else None
        server = Server(seat.lighthouse, seat.key, silence=min(LONGEST_SILENCE, timeout / 4))
        server.post("setup", [memoryview(text)])
        self.meetings = Meetings(
            group, server, client, setup, seat.replicas, min_replicas, timeout, longest_wait
        )
        addresses, digest = group.gather_objects(server.name), hashlib.sha256(text).hexdigest()
        self.report = Report(name, seat.replica, addresses, digest, lineage="")
        self.standing = Standing(seat.key.sign("job", seat.lighthouse, digest)[:16], 0, 0, "")
        self._of_last_meeting = self.standing
        self.announce([0, 0, True])
        self.counted: list[int] = []
        """The replicas in the last exchange. Before the first, those in the first quorum."""
        self.is_donor = False
        """Whether a replica waits for `offer_state`."""
        self.donor: Report | None = None
        """The replica from which this one last took its state."""
        self._admitted: list[Report] = []
        self._current: list[Report] = []
        """Those of the last quorum, and those of them that were not behind."""
        self._state: Any = None
        self._error: ClusterError | None = None
        self._executor = ThreadPoolExecutor(1, "metaopt-meeting")
        self._in_flight: Future[Received | None] | None = None

    def join(self, checksum: int) -> None:
        """Collective. If the others have begun, or have other weights, there is a state to take."""
        lineage = str(hash(tuple(self.meetings.group.gather_objects(checksum))))
        self.report = replace(self.report, lineage=lineage)
        self.start(START, 0, Message(), at_once=True)
        self.counted = [report.number for report in self._admitted]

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
        _, meetings, attendance, *_ = self.standing
        self.report = replace(
            self.report, windows=windows, purpose=purpose, meetings=meetings, attendance=attendance
        )
        self.announce([meetings + 1, 0, True])
        quorum = self.meetings.ask(self.report)
        if at_once or quorum.behind:  # A donor needs its whole state at the end of this step.
            received = _moved(self._meet(quorum, message, can_serve=True), device)
            return lambda: received
        future = self._in_flight = self._executor.submit(self._meet_meanwhile, quorum, message)
        return lambda: _moved(_result_of(future), device)

    def note_load(self, loaded: Standing | None = None) -> None:
        """The script has replaced the weights. Unless all replicas' have, this one is behind."""
        self._wait()
        self.report = replace(self.report, has_loaded=True)
        if loaded is not None and (own := self.standing).is_behind(loaded):
            meetings, attendance = map(max, own[1:3], loaded[1:3])
            self._stand(Standing(own.job, meetings, attendance, loaded.lineage))

    def offer_state(self, state: Any) -> None:
        self.is_donor = False
        offer_state(self.meetings.server, {"job": self.standing.job, "state": state})

    def take_state(self) -> Any:
        """What a donor has sent. All ranks get it in the same step, that of a `start`."""
        if self._in_flight is not None or self._state is None:
            return None
        sent, self._state = self._state, None
        self._stand(self._of_last_meeting._replace(job=sent["job"]))
        return sent["state"]

    def peers(self) -> list[Report]:
        """The other replicas that were counted in the last meeting."""
        return [each for each in self._current if each.name != self.report.name]

    def predecessors(self) -> list[Report]:
        """The peers that write before this one. They all do if it has only just caught up."""
        was_counted = len(peers := self.peers()) < len(self._current)
        return [each for each in peers if each.number < self.report.number or not was_counted]

    def is_lowest(self) -> bool:
        """Collective. Whether none of its predecessors is alive."""
        self._wait()
        return self.meetings.on_first(lambda: not any(map(self.status_of, self.predecessors())))

    def begin_export(self) -> Standing:
        self._wait()
        return self.standing._replace(step=self._point[1] + 1)

    def announce(self, point: list[int]) -> None:
        self._point = point
        text = json.dumps(Status(self.standing, point))
        self.meetings.server.post("status", [memoryview(text.encode())])

    def status_of(self, peer: Report) -> Status | None:
        """`None` if it is dead, frozen or out of reach."""
        status = self.meetings.server.read_json(peer.addresses[0], "status")
        return status and Status(Standing(*status[0]), status[1])

    def require_not_behind(self, own: Standing, stored: Standing | None, place: object) -> None:
        """Before a state with the standing `own` takes the place of what is stored.

        Raises `Superseded` if this replica can still catch up with that, or has done so.
        """
        if stored is None or not own.is_behind(stored):
            return
        others = (self.status_of(each) for each in self._admitted if each.name != self.report.name)
        if not self.standing.is_behind(stored) or any(
            status and not status.standing.is_behind(stored) for status in others
        ):
            raise Superseded
        raise CheckpointError(
            f"Replica {self.report.number} is behind what the job has stored in {place}, so it "
            "writes nothing. The others went on without it, and have ended. To train further, "
            f"start it again and resume. If this is to be a new job, give it a new {VARIABLE}."
        )

    def close(self) -> None:
        self._executor.shutdown()
        self.meetings.server.close()
        if self.meetings.client is not None:
            self.meetings.client.close()
        self._error = ClusterError("A later compose has taken this optimizer's place as a replica.")

    def _stand(self, standing: Standing) -> None:
        self.standing = standing
        self.announce([standing.meetings, 0, True])

    def _wait(self) -> None:
        if self._in_flight is not None:
            _result_of(self._in_flight)

    def _meet(self, quorum: Quorum, message: Message, can_serve: bool) -> Received | None:
        ending = self.meetings.run(self.report, quorum, message, can_serve)
        last, lineage = ending.quorum, str(ending.quorum.finished)
        self.report = replace(self.report, lineage=lineage, has_loaded=False)
        meetings = max(each.meetings for each in last.admitted) + 1
        attendance = max(each.attendance for each in last.admitted) + len(last.current)
        self._of_last_meeting = Standing(self.standing.job, meetings, attendance, lineage)
        if ending.state is None:  # Or else it is still behind, until it takes that state.
            self._stand(self._of_last_meeting)
        self._admitted, self._current, self._state = last.admitted, last.current, ending.state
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
    with Waiting():
        return future.result()


def _moved(received: Received | None, device: torch.device | None) -> Received | None:
    if received is None:
        return None
    count, *parts = received
    return Received(count, *([tensor.to(device) for tensor in part] for part in parts))

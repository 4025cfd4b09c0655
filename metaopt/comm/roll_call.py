"""Names a rank that is alive and does not arrive, and says where it stands.

A rank that has waited long asks all ranks, through the store, whether they are waiting too. Their
heartbeats answer. Those that are not waiting hold up the rest, however long the chain of waits is.
"""

from __future__ import annotations

import collections
import contextlib
import json
import math
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from metaopt.comm import heartbeat, stacks, waits
from metaopt.comm.meter import meter

NOTICE_SECONDS = 60.0
"""After so long a wait, one rank prints who is missing."""

_CALL = "metaopt/roll_call"
_ANSWER_BEATS = 6  # A rank that takes longer does not answer.
_LAST_CALL_BEATS = 10  # So long before a timeout, the ranks are asked again, for the error.
_YIELDING_BEATS = 2  # Other ranks ask so much later than rank 0, whose log is the one in view.
_MOST_PLACES = 4


class Answer(NamedTuple):
    host: str
    stack: Sequence[str] = ()
    is_waiting: bool = False
    is_sending: bool = False
    in_own_collective: bool = False
    launched_at: Sequence[str] = ()
    call: str = ""
    """The name of the call that this answers. Until the first, only the host is known."""


class _Call(NamedTuple):
    """What all ranks read at each beat."""

    name: str = ""
    is_last: bool = False
    is_open: bool = False


class RollCall:
    """The heartbeat's thread calls `beat`."""

    def __init__(
        self, store: dist.Store, rank: int, world_size: int, traffic: waits.Traffic
    ) -> None:
        self._store, self._rank, self._traffic = store, rank, traffic
        self._keys = [f"{_CALL}/{r}" for r in range(world_size)]
        self._host = socket.gethostname()
        self._beat, self._timeout = 1.0, math.inf
        self._collectives, self._last_look, self._until_due = -1, time.monotonic(), math.inf
        self._call, self._beats_to_answer = _Call(), 0
        self._heard = self._heard_last_call = -math.inf
        self._finding = ""
        store.set(self._keys[rank], json.dumps(Answer(self._host)))
        store.compare_set(_CALL, "", json.dumps(self._call))

    def finding(self) -> str:
        """Who held up the wait that has just timed out. It is empty if that is not known."""
        is_recent = time.monotonic() - self._heard_last_call < 4 * _LAST_CALL_BEATS * self._beat
        return self._finding if is_recent else ""

    def beat(self, timeout: timedelta) -> str | None:
        """It returns a reason to end the job, just before NCCL's watchdog would."""
        self._beat, now = heartbeat.beat_seconds(timeout), time.monotonic()
        self._timeout = heartbeat.collective_timeout(timeout).total_seconds()
        waits.seconds_in_collective(waits.main_frame())  # This starts the clock of a new wait.
        if meter.collectives != self._collectives:
            self._collectives, self._finding = meter.collectives, ""
            self._last_look, self._until_due = now, math.inf
        self._hear(self._store.get(_CALL))
        if self._beats_to_answer:
            return self._collect()
        if now - self._last_look >= min(self._until_due, *self._due_after(self._timeout)):
            self._last_look, self._until_due = now, self._ask_if_due()
        return None

    def _due_after(self, timeout: float) -> tuple[float, float]:
        """The lengths of a wait at which the notice and the last call are due."""
        return (
            NOTICE_SECONDS + _YIELDING_BEATS * self._beat * bool(self._rank),
            max(timeout - _LAST_CALL_BEATS * self._beat, timeout / 2),
        )

    def _ask_if_due(self) -> float:
        """Returns the seconds until it may be due."""
        if (wait := waits.current_wait()) is None:
            return math.inf
        unheard, timeout = time.monotonic() - self._heard, wait.timeout or self._timeout
        notice, last = self._due_after(timeout)
        unheard_last = time.monotonic() - self._heard_last_call
        is_last = last <= wait.seconds < timeout
        is_last &= unheard_last > min(wait.seconds, 2 * _LAST_CALL_BEATS * self._beat)
        if is_last or notice <= wait.seconds < unheard:
            if self._call.is_open and unheard < (_ANSWER_BEATS + 1) * self._beat:
                return 0.0
            call = _Call(f"{self._rank} at {time.monotonic_ns()}", is_last, is_open=True)
            self._hear(self._store.compare_set(_CALL, json.dumps(self._call), json.dumps(call)))
            if self._call != call:  # Another rank was first.
                return 0.0
            self._beats_to_answer = _ANSWER_BEATS
        due = [seconds - wait.seconds for seconds in (notice, last) if seconds > wait.seconds]
        return min(due, default=math.inf)

    def _hear(self, text: bytes) -> None:
        if (call := _Call(*json.loads(text))) == self._call:
            return
        self._call, self._beats_to_answer = call, 0
        if call.is_last:
            self._heard_last_call = time.monotonic()
        if call.is_open:
            self._heard = time.monotonic()
            self._store.set(self._keys[self._rank], json.dumps(self._answer()))
        elif call.is_last:
            self._finding = self._store.get(f"{_CALL}/finding").decode()

    def _answer(self) -> Answer:
        stack, wait = stacks.main_stack(), waits.current_wait(with_frames=True)
        answer = Answer(self._host, stacks.shortened(stack), call=self._call.name)
        if wait is None or wait.seconds < self._beat:  # Ranks that work together wait briefly.
            return answer
        return answer._replace(
            is_waiting=True,
            is_sending=self._traffic.seconds_idle < self._beat,
            in_own_collective=stacks.ends_in_own_collective(wait.launched_at or stack),
            launched_at=stacks.shortened(wait.launched_at),
        )

    def _collect(self) -> str | None:
        call = self._call
        answers = [Answer(*json.loads(text)) for text in self._store.multi_get(self._keys)]
        silent = {rank: each for rank, each in enumerate(answers) if each.call != call.name}
        self._beats_to_answer -= 1
        if silent and self._beats_to_answer:
            return None
        wait, answered = waits.current_wait(), dict(enumerate(answers))
        if wait is None or wait.seconds < min(self._due_after(wait.timeout or self._timeout)):
            wait, silent, answered = None, {}, {}  # The ranks have met in the meantime.
        finding = describe({r: each for r, each in answered.items() if r not in silent}, silent)
        # The heartbeat has a better test for a rank that is dead or frozen.
        self._store.set(f"{_CALL}/finding", reason := "" if silent else finding)
        closed = json.dumps(call._replace(is_open=False))
        self._hear(self._store.compare_set(_CALL, json.dumps(call), closed))
        if wait is None or not finding or (call.is_last and wait.is_metaopts):
            return None
        waited = f"Rank {self._rank} has waited {wait.seconds:.0f} seconds for other ranks"
        if not call.is_last:
            _print(
                f"{waited}, and goes on waiting. That is fine if they have long work.\n{finding}"
            )
            return None
        # No `ClusterError` may follow: torch raises its own error, or its watchdog aborts.
        _print(f"{waited}, and may soon time out.\n{finding}")
        return f"{waited}.\n{finding}" if wait.on_nccl and reason else None


def describe(answers: Mapping[int, Answer], silent: Mapping[int, Answer]) -> str:
    """The ranks that hold up the others. It is empty if all are in one slow collective."""
    late = {rank: answer for rank, answer in answers.items() if not answer.is_waiting}
    places = _by_place(late)
    lines = []
    if silent:
        lines.append(
            f"No answer from {_name(silent)}: dead, frozen, or in a call that holds the GIL."
        )
    elif not late:
        places = _by_place(answers)
        if len(places) == 1 or any(answer.is_sending for answer in answers.values()):
            return ""
        lines.append("All ranks wait, but not in the same call.")
    for ranks in places[:_MOST_PLACES]:
        first = next(iter(ranks.values()))
        if not first.is_waiting:
            state = "Not arrived"
        elif first.in_own_collective:
            state = "In a torch.distributed call of the program's own"
        else:
            state = "Waiting"
        lines.append(f"{state}: {_name(ranks)}, at")
        lines += [f"  {frame}" for frame in first.launched_at or first.stack]
        if first.launched_at and first.launched_at != first.stack:
            lines += ["  The host has gone on to", *(f"  {frame}" for frame in first.stack)]
    if rest := sum(map(len, places[_MOST_PLACES:])):
        lines.append(f"Ranks in yet other places: {rest}.")
    return "\n".join(lines)


def _by_place(answers: Mapping[int, Answer]) -> list[dict[int, Answer]]:
    """The likeliest culprits come first: those in a collective of their own, and the fewest."""
    places = collections.defaultdict[tuple[bool, str], dict[int, Answer]](dict)
    for rank, answer in answers.items():
        place = "\n".join(answer.launched_at or answer.stack)
        places[not answer.in_own_collective, place][rank] = answer
    return [places[key] for key in sorted(places, key=lambda key: (key[0], len(places[key])))]


def _name(ranks: Mapping[int, Answer]) -> str:
    named = [f"rank {rank} on {answer.host}" for rank, answer in list(ranks.items())[:4]]
    rest = len(ranks) - len(named)
    return ", ".join(named) + (f" and {rest} more" if rest else "")


def _print(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # A closed stream must not stop the heartbeat.
        print(f"metaopt: {text}\n", end="", file=sys.stderr, flush=True)

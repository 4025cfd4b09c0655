"""Puts the exchanges between ranks into a schedule, so that it ends even if every send blocks.

NCCL runs a device's sends and receives in the order of their launch, and a send ends only when it
is received. So each rank simulates the schedules of all ranks on one clock. A message travels at
the first instant at which its sender and its receiver are both between actions, and a rank starts
all its sends and receives of that instant together. The clock orders the exchanges of all ranks,
so none can wait for another in a circle. Real timing changes only how long they wait.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from metaopt.meta.pipeline.schedule import Action, Mode, actions_of


class Message(NamedTuple):
    """One micro-batch's activations or gradients, on their way between neighbouring stages."""

    source: int
    target: int
    part: int = 0


class Exchange(NamedTuple):
    """Two ranks list the messages between them in the same order."""

    sends: Sequence[Message] = ()
    receives: Sequence[Message] = ()


Timetable = Sequence[Action | Exchange]


@functools.lru_cache(maxsize=64)
def timetables(mode: Mode, degree: int, stages: int, parts: int) -> Sequence[Timetable]:
    """One for each rank."""
    todo = [collections.deque(actions_of(mode, r, degree, stages, parts)) for r in range(degree)]
    tables: list[list[Action | Exchange]] = [[] for _ in range(degree)]
    busy_until, unsent, delivered = [0] * degree, list[Message](), set[Message]()
    for now in itertools.takewhile(lambda _: any(todo), itertools.count()):
        idle = {rank for rank in range(degree) if busy_until[rank] <= now}
        due = [m for m in unsent if {m.source % degree, m.target % degree} <= idle]
        delivered.update(due)
        unsent = [message for message in unsent if message not in delivered]
        for rank in sorted(idle):
            sends = [message for message in due if message.source % degree == rank]
            receives = [message for message in due if message.target % degree == rank]
            if sends or receives:
                tables[rank].append(Exchange(sends, receives))
            while todo[rank] and busy_until[rank] <= now:
                needed, produced = _messages_of(todo[rank][0], stages)
                if needed and needed not in delivered:
                    break
                tables[rank].append(action := todo[rank].popleft())
                busy_until[rank] = now + _duration(action)
                unsent += [produced] if produced else []
        assert max(busy_until) > now, f"the schedule {mode} can't go on"
    return tables


def _duration(action: Action) -> int:
    """In proportion to the operations of a linear layer. The first stage's inputs need none."""
    for_inputs = 1 if action.stage else 0
    durations = {"forward": 1, "backward": 2, "inputs": for_inputs, "weights": 2 - for_inputs}
    return durations[action.kind]


def _messages_of(action: Action, stages: int) -> tuple[Message | None, Message | None]:
    """The one that it needs, and the one that it produces."""
    kind, stage, part = action
    if kind == "weights":
        return None, None
    source, target = (stage - 1, stage + 1) if kind == "forward" else (stage + 1, stage - 1)
    return (
        Message(source, stage, part) if 0 <= source < stages else None,
        Message(stage, target, part) if 0 <= target < stages else None,
    )

"""Ends a job whose ranks all wait, each for a collective that the others will never call.

A wait alone proves nothing, since another rank may be computing or writing a file. So each rank's
heartbeat tells the store while the rank is blocked, and the last one to say so compares the places.
"""

from __future__ import annotations

import collections
import contextlib
import json
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

import torch.distributed as dist

from metaopt.comm.group import Group
from metaopt.comm.waits import Traffic, main_frame, module_of, seconds_in_collective

PATIENCE_SECONDS = 20.0
"""A rank that has been in one wait for so long, and has sent next to nothing, is blocked."""

_CONFIRMING_BEATS = 3
_COUNT = "metaopt/blocked"
_LIBRARIES = ("metaopt.", "torch.", "contextlib")


class _Wait(NamedTuple):
    group: Group
    description: str
    thread: int


class _Place(NamedTuple):
    """Where a rank is blocked. Under `expecting_all`, it names the process group and its size."""

    description: str
    group: str = ""
    size: int = 0


_expecting: _Wait | None = None


@contextlib.contextmanager
def expecting_all(group: Group, description: str) -> Iterator[None]:
    """Around a collective on the CPU that some ranks of `group` may fail to call.

    If they have gone on to another collective, every rank of the job gets a `ClusterError` that
    says who waited where. `description` completes "Rank 0 ...", and may go on with a remedy.
    """
    global _expecting
    outer, _expecting = _expecting, _Wait(group, description, threading.get_ident())
    try:
        yield
    finally:
        _expecting = outer


class DeadlockWatch:
    """The heartbeat's thread calls it at every beat. It returns the reason to end the job."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, traffic: Traffic) -> None:
        self._store, self._traffic = store, traffic
        self._keys = [f"{_COUNT}/{r}" for r in range(world_size)]
        self._own_key = self._keys[rank]
        self._is_blocked = False
        self._beats_to_verdict = 0
        store.set(self._own_key, "")

    def __call__(self) -> str | None:
        place = self._blocked_at()
        if (place is not None) != self._is_blocked:
            self._is_blocked = place is not None
            self._store.set(self._own_key, json.dumps(place) if place else "")
            count = self._store.add(_COUNT, 1 if place else -1)
            # A rank whose wait has just ended needs a beat to say so.
            self._beats_to_verdict = _CONFIRMING_BEATS if count >= len(self._keys) else 0
        elif self._beats_to_verdict:
            self._beats_to_verdict -= 1
            if not self._beats_to_verdict and all(texts := self._store.multi_get(self._keys)):
                return _verdict([_Place(*json.loads(text)) for text in texts])
        return None

    def _blocked_at(self) -> _Place | None:
        wait = _expecting
        frame = sys._current_frames().get(wait.thread) if wait else main_frame()
        seconds = seconds_in_collective(frame) or 0.0
        if frame is None or min(seconds, self._traffic.seconds_idle) < PATIENCE_SECONDS:
            return None
        if wait is not None:
            return _Place(wait.description, wait.group.handle.group_name, wait.group.size)
        return _Place(_describe_call(frame))


def _verdict(places: Sequence[_Place]) -> str | None:
    arrived = collections.Counter(place.group for place in places)
    if all(arrived[place.group] >= place.size for place in places):
        return None
    ranks = collections.defaultdict(list)
    for rank, place in enumerate(places):
        ranks[place.description.removesuffix(".")].append(rank)
    sentences = [
        f"Rank {first}{f' (and {len(rest)} more)' if rest else ''} {description}."
        for description, (first, *rest) in list(ranks.items())[:8]
    ]
    return " ".join(["The ranks wait for each other in different places.", *sentences])


def _describe_call(frame: FrameType) -> str:
    """The call that the user's code made, and its line."""
    call = frame.f_code.co_qualname
    while module_of(frame).startswith(_LIBRARIES) and frame.f_back is not None:
        if "<locals>" not in frame.f_code.co_qualname:  # A decorator's wrapper has no useful name.
            call = frame.f_code.co_qualname
        frame = frame.f_back
    return f"waits in {call}, called at {frame.f_code.co_filename}:{frame.f_lineno}"

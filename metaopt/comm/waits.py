"""Tells another thread whether this rank is waiting for other ranks. The wait pays nothing."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

import psutil

from metaopt import torch_private
from metaopt.comm.stacks import Frame, ends_in_metaopt, main_stack, recorded_stack

_WAITING_MODULES = ("metaopt.comm.", "torch.distributed.distributed_c10d")
_IDLE_BYTES = 2**16
"""A process that writes more in one beat is sending a long message, or a file."""


class Wait(NamedTuple):
    seconds: float
    timeout: float | None = None
    """The collective's own, where it is known."""
    on_nccl: bool = False
    launched_at: Sequence[Frame] = ()
    """On NCCL the host goes on, and blocks at some later line."""
    is_metaopts: bool = False
    """Whether the host is blocked in metaopt, which turns a timeout into a `ClusterError`."""


def current_wait(with_frames: bool = False) -> Wait | None:
    """Of the main thread, or of the device. It can take a while, so it is not for every beat."""
    if wait := _recorded_wait("nccl", with_frames):
        return wait
    if (seconds := seconds_in_collective(main_frame())) is not None:
        return Wait(seconds, is_metaopts=ends_in_metaopt(main_stack()))
    # DTensor, compiled graphs and a `Work` that the script holds wait in frames of their own.
    return _recorded_wait("gloo", with_frames=False)


def _recorded_wait(backend: str, with_frames: bool) -> Wait | None:
    # An error would end the heartbeat, and a healthy rank would then be taken for dead.
    with contextlib.suppress(LookupError, TypeError, RuntimeError):
        if entry := torch_private.oldest_unfinished_collective(backend, with_frames):
            return Wait(
                seconds=time.time() - entry["time_created_ns"] / 1e9,
                timeout=entry["timeout_ms"] / 1e3,
                on_nccl=backend == "nccl",
                launched_at=recorded_stack(entry.get("frames", ())),
            )
    return None


def seconds_in_collective(frame: FrameType | None) -> float | None:
    """Since this was first asked of a thread's innermost frame. `None` if that is no collective."""
    if frame is None or not module_of(frame).startswith(_WAITING_MODULES):
        return None
    # A note on the frame ends with the call. A reference to it would keep tensors alive.
    now = time.monotonic()
    return now - float(frame.f_locals.setdefault("waiting since", now))


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


class Traffic:
    """Tells a wait from a long transfer. Linux counts what gloo sends as written."""

    def __init__(self) -> None:
        self._written, self._last_busy = 0, time.monotonic()

    def sample(self) -> None:
        """Call it at every beat."""
        written = psutil.Process().io_counters().write_chars if sys.platform == "linux" else 0
        if written - self._written > _IDLE_BYTES:
            self._last_busy = time.monotonic()
        self._written = written

    @property
    def seconds_idle(self) -> float:
        return time.monotonic() - self._last_busy

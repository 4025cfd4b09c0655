"""Clocks that a training step can read without waiting for anything."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from typing import Any, Protocol

import torch

_SCHEDULER_FILE = "/proc/thread-self/schedstat"


class Clock(Protocol):
    cost: float
    """Roughly the host's seconds for one reading, with its share of the bookkeeping."""

    def read(self) -> Any: ...

    def has_reached(self, reading: Any) -> bool: ...

    def between(self, first: Any, second: Any) -> tuple[float, float]:
        """The seconds from one reading to the next, and those of them that were without a core."""


def clock_for(device: torch.device) -> Clock:
    return DeviceClock(device) if device.type == "cuda" else HostClock()


class HostClock:
    """On Linux, it also knows how long the thread that made it has waited for a core.

    Where processes outnumber cores, that wait differs between ranks more than their work does.
    """

    cost = 10e-6

    def __init__(self) -> None:
        self._file: int | None = None
        with contextlib.suppress(OSError):
            self._file = os.open(_SCHEDULER_FILE, os.O_RDONLY)
            weakref.finalize(self, os.close, self._file)

    def read(self) -> tuple[float, bytes]:
        try:
            counts = b"" if self._file is None else os.pread(self._file, 64, 0)
        except OSError:  # That thread has ended.
            counts = b""
        return time.perf_counter(), counts

    def has_reached(self, reading: object) -> bool:
        return True

    def between(
        self, first: tuple[float, bytes], second: tuple[float, bytes]
    ) -> tuple[float, float]:
        seconds = second[0] - first[0]
        if first[1] == second[1] or not second[1]:
            return seconds, 0.0
        nanoseconds = int(second[1].split()[1]) - int(first[1].split()[1])
        return seconds, min(nanoseconds / 1e9, seconds)


class DeviceClock:
    """The time on a GPU's stream, which the host usually runs ahead of."""

    cost = 20e-6

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)

    def read(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def has_reached(self, reading: Any) -> bool:
        return bool(reading.query())

    def between(self, first: Any, second: Any) -> tuple[float, float]:
        return first.elapsed_time(second) / 1000, 0.0

"""Counts what this process sends and waits for, and names its work for the profiler."""

import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch.profiler import record_function

from metaopt import torch_private


@dataclass
class Meter:
    bytes_sent: float = 0.0
    """By the textbook: an all-reduce of n bytes among N ranks sends 2n(N − 1)/N from each."""
    collectives: int = 0
    seconds_waiting: float = 0.0
    seconds_loading: float = 0.0
    """In the loaders of `cluster.iterate`."""

    def count(self, size: float) -> None:
        self.bytes_sent += size
        self.collectives += 1


meter = Meter()

_listeners: list[weakref.WeakMethod[Callable[[bool], None]]] = []


def tell_of_waits(method: Callable[[bool], None]) -> None:
    """While its object lives, it gets `False` as each wait begins, and `True` as it ends."""
    global _listeners
    _listeners = [*(each for each in _listeners if each()), weakref.WeakMethod(method)]


class Waiting:
    """Around a call that blocks until other ranks have done their part."""

    def __enter__(self) -> None:
        self._tell(has_ended=False)
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        meter.seconds_waiting += time.perf_counter() - self._start
        self._tell(has_ended=True)

    def _tell(self, has_ended: bool) -> None:
        for listener in _listeners:
            if method := listener():
                method(has_ended)


def span(name: str) -> AbstractContextManager[object]:
    return record_function(f"metaopt::{name}") if torch_private.is_profiling() else nullcontext()

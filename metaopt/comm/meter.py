"""Counts what this process sends through its groups, and names its work for the profiler."""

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

    def count(self, size: float) -> None:
        self.bytes_sent += size
        self.collectives += 1


meter = Meter()


def span(name: str) -> AbstractContextManager[object]:
    return record_function(f"metaopt::{name}") if torch_private.is_profiling() else nullcontext()

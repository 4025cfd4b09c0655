"""Where each rank lies on the axes. It is plain data, so a plan needs no running job."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from metaopt.errors import MetaoptError
from metaopt.options.typed import suggest

AXES = ("replica", "pipeline", "data", "context", "tensor")
"""From the outside in. Neighbouring ranks differ on the last axis."""

MODEL_AXES = ("pipeline", "context", "tensor")
"""Ranks that differ only on these read the same batch."""


@dataclass(frozen=True)
class Grid:
    """The job's ranks as an array with one dimension for each axis."""

    ranks: tuple[int, ...]
    """The array's elements, in row order."""
    claimed: Mapping[str, int] = field(default_factory=dict)
    """The size of each axis that a meta-optimizer has claimed. `data` takes what they leave."""

    @classmethod
    def flat(cls, world_size: int) -> Self:
        """Every rank lies on the data axis."""
        return cls(tuple(range(world_size)))

    def claim(self, axis: str, size: int) -> Self:
        return replace(self, claimed={**self.claimed, axis: size})

    def with_replicas(self, replicas: Sequence[Sequence[int]]) -> Self:
        ranks = tuple(rank for replica in replicas for rank in replica)
        return replace(self, ranks=ranks).claim("replica", len(replicas))

    def size(self, *axes: str) -> int:
        """The number of ranks that differ only on these axes."""
        return math.prod(self.shape[_position(axis)] for axis in axes)

    @property
    def shape(self) -> tuple[int, ...]:
        rest = len(self.ranks) // math.prod(self.claimed.values())
        return tuple(rest if axis == "data" else self.claimed.get(axis, 1) for axis in AXES)

    @property
    def array(self) -> np.ndarray[Any, Any]:
        return np.array(self.ranks).reshape(self.shape)

    def coordinate(self, rank: int, axis: str) -> int:
        return int(np.unravel_index(self.ranks.index(rank), self.shape)[_position(axis)])

    def partition(self, *axes: str) -> list[list[int]]:
        """The sets of ranks that differ only on these axes."""
        inner = sorted(map(_position, axes))
        moved = np.moveaxis(self.array, inner, range(-len(inner), 0))
        return [sorted(part) for part in moved.reshape(-1, self.size(*axes)).tolist()]

    @property
    def replicas(self) -> list[list[int]]:
        """The ranks of each replica."""
        return self.partition(*AXES[1:])

    @property
    def readers(self) -> list[int]:
        """For each of the job's distinct batches, the first of the ranks that read it."""
        return sorted(ranks[0] for ranks in self.partition(*MODEL_AXES))

    def subdivide_data(self, degree: int) -> tuple[list[list[int]], list[list[int]]]:
        """Cut the data axis into runs of `degree` ranks.

        Returns the runs, and the sets of ranks that have the same place in theirs.
        """
        parts = self.partition("data")
        runs = [part[i : i + degree] for part in parts for i in range(0, len(part), degree)]
        return runs, [part[place::degree] for part in parts for place in range(degree)]


def _position(axis: str) -> int:
    if axis not in AXES:
        raise MetaoptError(f"{axis!r} is no axis. {suggest(axis, AXES)}")
    return AXES.index(axis)

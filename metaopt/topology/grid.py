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

DATA_AXES = ("data", "context")
"""Gradients are reduced, and sharded, over these."""

STAGE_AXES = (*DATA_AXES, "tensor")
"""Ranks that differ only on these run the same stages of a pipeline."""

EXPERT_AXES = ("replica", "pipeline", "expert_data", "expert", "tensor")
"""The same ranks as experts see them: `expert` divides `DATA_AXES`, and leaves `expert_data`."""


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
        view = _view_with(axes)
        return math.prod(self._shape_in(view)[view.index(axis)] for axis in axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape_in(AXES)

    def _shape_in(self, view: Sequence[str]) -> tuple[int, ...]:
        sizes = [self.claimed.get(axis, 1) for axis in view]
        sizes[2] = len(self.ranks) // math.prod(sizes)
        return tuple(sizes)

    @property
    def least_replica(self) -> int:
        """The fewest ranks that hold one copy of the model."""
        shared = math.lcm(self.size("context"), self.size("expert"))
        return self.size("pipeline", "tensor") * shared

    @property
    def array(self) -> np.ndarray[Any, Any]:
        return np.array(self.ranks).reshape(self.shape)

    def coordinate(self, rank: int, axis: str) -> int:
        view = _view_with([axis])
        return int(np.unravel_index(self.ranks.index(rank), self._shape_in(view))[view.index(axis)])

    def partition(self, *axes: str) -> list[list[int]]:
        """The sets of ranks that differ only on these axes."""
        view = _view_with(axes)
        inner, array = sorted(map(view.index, axes)), self.array.reshape(self._shape_in(view))
        moved = np.moveaxis(array, inner, range(-len(inner), 0))
        return [sorted(part) for part in moved.reshape(-1, self.size(*axes)).tolist()]

    @property
    def replicas(self) -> list[list[int]]:
        """The ranks of each replica."""
        return self.partition(*AXES[1:])

    @property
    def readers(self) -> list[int]:
        """For each of the job's distinct batches, the first of the ranks that read it."""
        return sorted(ranks[0] for ranks in self.partition(*MODEL_AXES))

    def data_rank(self, rank: int) -> int:
        """Batches are numbered in rank order, also where the replicas' ranks alternate."""
        return self.readers.index(next(p for p in self.partition(*MODEL_AXES) if rank in p)[0])

    def subdivide(
        self, degree: int, axes: Sequence[str] = DATA_AXES
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Cut the ranks along these axes into runs of `degree`.

        Returns the runs, and the sets of ranks that have the same place in theirs.
        """
        parts = self.partition(*axes)
        runs = [part[i : i + degree] for part in parts for i in range(0, len(part), degree)]
        return runs, [part[place::degree] for part in parts for place in range(degree)]

    def expert_degree(self, degree: int) -> int:
        """Where other weights are sharded over `degree` ranks, an expert's are over so many."""
        return degree // math.gcd(degree, self.size("expert"))


def _view_with(axes: Sequence[str]) -> tuple[str, ...]:
    for view in (AXES, EXPERT_AXES):
        if all(axis in view for axis in axes):
            return view
    for axis in axes:
        if axis not in (known := (*AXES, *EXPERT_AXES)):
            raise MetaoptError(f"{axis!r} is no axis. {suggest(axis, known)}")
    raise MetaoptError(f"The axes {axes} overlap: expert divides data × context.")

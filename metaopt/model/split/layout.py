"""Which elements of a split tensor each rank has. Nothing here touches a tensor."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple


class Layout(NamedTuple):
    """Along `dim`, the ranks take turns with runs of these `sizes`, and do so `repeats` times.

    A sequence that is cut in two repeats once for each row after `view(-1, features)`.
    """

    dim: int
    sizes: tuple[int, ...]
    repeats: int = 1

    @classmethod
    def even(cls, dim: int, length: int, ranks: int, repeats: int = 1) -> Layout:
        """`length` is that of one repeat. The first ranks get what is left over."""
        return cls(dim, tuple(len(range(rank, length, ranks)) for rank in range(ranks)), repeats)

    @property
    def length(self) -> int:
        """Of the whole tensor along `dim`."""
        return self.repeats * sum(self.sizes)

    @property
    def is_ragged(self) -> bool:
        """Whether only some parts have length 1, so that ranks may differ on what is contiguous."""
        return self.repeats * min(self.sizes) == 1 < max(self.sizes)

    def at(self, dim: int) -> Layout:
        return self if dim == self.dim else Layout(dim, self.sizes, self.repeats)

    def between(self, start: int, stop: int) -> Layout:
        """That of a slice, if there is one repeat. A rank's run may be empty."""
        bounds = (min(max(end, start), stop) for end in itertools.accumulate(self.sizes, initial=0))
        return Layout(self.dim, tuple(b - a for a, b in itertools.pairwise(bounds)))

    def local_shape(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        return (*shape[: self.dim], self.repeats * self.sizes[rank], *shape[self.dim + 1 :])


@functools.lru_cache(maxsize=4096)
def reshaped(layout: Layout, old: Sequence[int], new: Sequence[int]) -> Layout | None:
    """The layout in which each rank has the same elements under another shape, if there is one."""
    runs = [size * math.prod(old[layout.dim + 1 :]) for size in layout.sizes]
    period, inner = sum(runs), 1
    for dim in reversed(range(len(new) if all(new) else 0)):
        if inner * new[dim] % period == 0:
            if any(run % inner for run in runs):
                return None
            return Layout(dim, tuple(run // inner for run in runs), inner * new[dim] // period)
        inner *= new[dim]
    return None


class Run(NamedTuple):
    """Neighbouring elements that one rank has, and one rank is to get."""

    length: int
    source: int
    target: int


@functools.lru_cache(maxsize=256)
def runs_between(old: Layout, new: Layout) -> Sequence[Run]:
    """For two layouts along one dimension, in the order of the whole tensor."""
    (old_ends, old_ranks), (new_ends, new_ranks) = _ends(old), _ends(new)
    runs, start, i, j = [], 0, 0, 0
    while start < old.length:
        stop = min(old_ends[i], new_ends[j])
        runs.append(Run(stop - start, old_ranks[i], new_ranks[j]))
        start, i, j = stop, i + (old_ends[i] == stop), j + (new_ends[j] == stop)
    return runs


def _ends(layout: Layout) -> tuple[list[int], list[int]]:
    ends = itertools.accumulate(layout.sizes * layout.repeats)
    return list(ends), list(range(len(layout.sizes))) * layout.repeats

"""Where tensors lie in flat buckets, and which rank owns what.

These are pure functions of sizes, so every rank and every run arrives at the same layout.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch

ALIGNMENT = 8
"""A GPU's fused kernels use vector loads only on tensors that start at a multiple of this many."""

_WORTH_PADDING = 512 * ALIGNMENT


@dataclass(frozen=True)
class Layout:
    """One flat bucket."""

    members: tuple[int, ...]
    """Its tensors, as indices into the list that was laid out."""
    spans: tuple[range, ...]
    """The elements that each of them takes. They follow on from each other, starting at 0."""
    bounds: Sequence[int]
    """Rank r owns elements `bounds[r]` to `bounds[r + 1]`. What no span covers is padding."""

    @property
    def size(self) -> int:
        return self.bounds[-1]

    def part(self, position: int, rank: int) -> range | None:
        """What `rank` owns of the tensor at `position`, counted from the tensor's start."""
        span = self.spans[position]
        if not span:
            return range(0) if rank == 0 else None
        start, stop = max(span.start, self.bounds[rank]), min(span.stop, self.bounds[rank + 1])
        return range(start - span.start, stop - span.start) if start < stop else None


def lay_out(
    sizes: Sequence[int],
    dtypes: Sequence[torch.dtype],
    *,
    bucket_bytes: int,
    ranks: int,
    owners: Sequence[int] | None = None,
    first_bytes: int | None = None,
    aligned: bool = True,
) -> list[Layout]:
    """Pack tensors, in order, into buckets of one dtype, and split each bucket among `ranks`.

    A bucket is split evenly, through tensors where need be. With `owners`, each tensor goes whole
    to its owner instead. With `first_bytes`, buckets start at that size and double. With
    `aligned`, tensors of an odd size go last, and large chunks are padded to `ALIGNMENT`.
    """
    layouts = []
    costs = [size * dtype.itemsize for size, dtype in zip(sizes, dtypes, strict=True)]
    for members in pack(costs, dtypes, bucket_bytes, first_bytes):
        if aligned:
            members.sort(key=lambda i: is_odd(sizes[i]))
        if owners is None:
            share = -(-sum(sizes[i] for i in members) // ranks)
            if aligned and share >= _WORTH_PADDING:
                share += -share % ALIGNMENT
            bounds = even_bounds(share, ranks)
        else:
            members.sort(key=owners.__getitem__)
            shares = [0] * ranks
            for i in members:
                shares[owners[i]] += sizes[i]
            bounds = (0, *itertools.accumulate(shares))
        layouts.append(Layout(tuple(members), _end_to_end([sizes[i] for i in members]), bounds))
    return layouts


def lay_out_rows(
    shapes: Sequence[torch.Size],
    dtypes: Sequence[torch.dtype],
    units: Sequence[int],
    *,
    bucket_bytes: int,
    ranks: int,
) -> list[Layout]:
    """Buckets in which every rank owns an equal number of each tensor's rows, with padding.

    A bucket is one chunk for each rank, and `spans` are the tensors' places within a chunk. Tensors
    of one unit and dtype are never put in different buckets.
    """
    sizes = [-(-shape[0] // ranks) * shape[1:].numel() for shape in shapes]
    runs: dict[tuple[int, torch.dtype], list[int]] = {}
    for index, key in enumerate(zip(units, dtypes, strict=True)):
        runs.setdefault(key, []).append(index)
    costs = [
        sum(sizes[i] for i in run) * ranks * dtype.itemsize for (_, dtype), run in runs.items()
    ]
    indices, layouts = list(runs.values()), []
    for packed in pack(costs, [dtype for _, dtype in runs], bucket_bytes):
        members = tuple(
            sorted((i for r in packed for i in indices[r]), key=lambda i: is_odd(sizes[i]))
        )
        spans = _end_to_end([sizes[index] for index in members])
        layouts.append(Layout(members, spans, even_bounds(spans[-1].stop, ranks)))
    return layouts


def is_odd(size: int) -> bool:
    """Whether what follows so many elements in a buffer is off `ALIGNMENT`."""
    return size % ALIGNMENT > 0


def _end_to_end(sizes: Sequence[int]) -> tuple[range, ...]:
    return tuple(
        itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    )


def even_bounds(share: int, ranks: int) -> Sequence[int]:
    """Those of chunks of `share` elements. A range costs the same for any number of ranks."""
    return range(0, share * ranks + 1, share) if share else (0,) * (ranks + 1)


def is_even(bounds: Sequence[int]) -> bool:
    if isinstance(bounds, range):
        return True
    share, ranks = bounds[1], len(bounds) - 1
    return share * ranks == bounds[-1] and tuple(bounds) == tuple(even_bounds(share, ranks))


def chunks(bounds: Sequence[int]) -> Iterator[tuple[int, slice]]:
    """The chunks that are not empty, each with its owner."""
    start = 0
    while start < bounds[-1]:
        owner = bisect.bisect_right(bounds, start) - 1
        yield owner, slice(start, start := bounds[owner + 1])


def cut(tensors: Sequence[torch.Tensor], start: int, stop: int) -> list[torch.Tensor]:
    """Of flat tensors laid end to end, the views that cover the elements `start` to `stop`."""
    views = []
    for tensor in tensors:
        size = tensor.numel()
        if max(start, 0) < min(stop, size):
            views.append(tensor if start <= 0 and size <= stop else tensor[max(start, 0) : stop])
        start, stop = start - size, stop - size
    return views


def pack(
    costs: Sequence[int], kinds: Sequence[Hashable], limit: int, first: int | None = None
) -> list[list[int]]:
    """Indices in runs of one kind that cost `limit` at most, or hold a single item.

    Runs are ordered by their last item, which is when a backward pass completes them.
    With `first`, the limit starts there and doubles with each run.
    """
    runs: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    size = min(first or limit, limit)
    for index, (cost, kind) in enumerate(zip(costs, kinds, strict=True)):
        run, room = filling.get(kind, ([], 0))
        if not run or cost > room:
            run, room, size = [], size, min(2 * size, limit)
            runs.append(run)
        run.append(index)
        filling[kind] = (run, room - cost)
    return sorted(runs, key=lambda run: run[-1])


def flat_view(tensor: torch.Tensor, part: range | None = None) -> torch.Tensor:
    """A dense tensor's elements, or `part` of them, in the order in which memory holds them."""
    part = range(tensor.numel()) if part is None else part
    return tensor.detach().as_strided((len(part),), (1,), tensor.storage_offset() + part.start)


def joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Dense tensors' elements, end to end, for reading only. It is a view if there is just one."""
    flats = [flat_view(tensor) for tensor in tensors]
    return flats[0] if len(flats) == 1 else torch.cat(flats)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill a stretch of memory, in any order, with no gap or overlap."""
    return tensor.permute(memory_order(tensor)).is_contiguous()


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions, from the one whose steps through memory are longest."""
    dimensions = list(range(tensor.ndim))
    return (
        dimensions
        if tensor.is_contiguous()
        else sorted(dimensions, key=tensor.stride, reverse=True)
    )


def balance(sizes: Sequence[int], ranks: int) -> list[int]:
    """An owner for each size: the largest first, to the rank that has least."""
    owners, loads = [0] * len(sizes), [(0, rank) for rank in range(min(ranks, len(sizes)))]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], owners[index]))
    return owners

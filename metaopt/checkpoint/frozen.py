"""Checksums that stand in for frozen parameters, and don't depend on how those are laid out.

A checksum is the sum, modulo 2^64, of each element's bits times a factor. That factor is the
product of a hash of each of the element's indices in the whole tensor. So the ranks' terms add up
to one number, whichever elements each rank has and in whichever order its memory holds them.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from metaopt.parameters.placement import Placement, owned_by, placement_of, stored_values
from metaopt.plugin.job import Job

_CHUNK = 2**18
_INTEGERS = {1: torch.int8, 2: torch.int16}


class Checksums:
    """Works out this rank's terms, with each parameter cast to its dtype in `dtypes`."""

    def __init__(
        self, parameters: Mapping[str, torch.Tensor], dtypes: Mapping[str, torch.dtype], job: Job
    ) -> None:
        self._names, self._group = list(dtypes), job.window.group
        placements = {name: placement_of(parameters[name]) for name in dtypes}
        owned = set(owned_by(job.topology, {n: (p, p.stored) for n, p in placements.items()}))
        self._terms = [
            term_of(stored_values(parameters[name]), placements[name], dtype)
            if name in owned
            else 0
            for name, dtype in dtypes.items()
        ]

    def total(self) -> dict[str, str]:
        """Collective over the replica."""
        if not self._names:
            return {}
        # In halves, so that no backend has to add with overflow.
        halves = torch.tensor([divmod(term, 2**32) for term in self._terms], device="cpu")
        sums = zip(self._names, self._group.all_reduce(halves).tolist(), strict=True)
        return {name: f"{(high * 2**32 + low) % 2**64:016x}" for name, (high, low) in sums}


def term_of(values: torch.Tensor, placement: Placement, dtype: torch.dtype) -> int:
    """The part of the checksum that comes from `values`, which are the elements that are stored."""
    shape, stored, device = placement.local_shape or (1,), placement.stored, values.device
    *outer, inner = placement.order or (0,)

    def factors(dim: int, indices: torch.Tensor) -> torch.Tensor:
        if placement.split and placement.split.dim == dim:
            indices = indices + placement.split.part * shape[dim]
        return _hash(indices * len(shape) + dim)

    total, at, length = torch.zeros((), dtype=torch.long, device=device), stored.start, shape[inner]
    while at < stored.stop:  # Each turn takes whole rows of memory, or a part of one.
        row, column = divmod(at, length)
        width = min(length - column, stored.stop - at, _CHUNK)
        height = min(stored.stop - at, _CHUNK) // length if width == length else 1
        bits = _bits(values[at - stored.start :][: height * width].to(dtype)).view(height, width)
        sums = (bits * factors(inner, torch.arange(column, column + width, device=device))).sum(1)
        rows = torch.arange(row, row + height, device=device)
        for dim in reversed(outer):
            sums *= factors(dim, rows % shape[dim])
            rows = rows // shape[dim]
        total += sums.sum()
        at += height * width
    return int(total) % 2**64


def _bits(values: torch.Tensor) -> torch.Tensor:
    """Wide elements are mixed from words of 32 bits, or two changes of sign would cancel."""
    words = values.view(_INTEGERS.get(values.itemsize, torch.int32)).view(len(values), -1)
    if words.shape[1] == 1:
        return words
    return (words * _hash(-1 - torch.arange(words.shape[1], device=values.device))).sum(1)


def _hash(numbers: torch.Tensor) -> torch.Tensor:
    """Odd, so that a change of one element always changes the sum."""
    mixed = (numbers + 1) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 31)) * 0x5851F42D4C957F2D
    return (mixed ^ (mixed >> 29)) | 1

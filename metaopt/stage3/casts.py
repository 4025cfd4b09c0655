"""Finds the weights that training uses only through a cast, such as autocast makes.

Each rank casts its share of those before it is gathered. That gives the same bits for half the
bytes. A wrong guess costs one more gather, and is not made again.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection

import torch

from metaopt.comm.group import Group
from metaopt.stage3.share import Share

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Casts:
    """Sets each share's `cast`, at the same point and to the same value on all of `voters`."""

    def __init__(self, voters: Group) -> None:
        self.have_changed = False
        """Whether this rank has seen a reason to call `agree`."""
        self._voters = voters
        self._uses: dict[Share, set[torch.dtype]] = {}

    def add(self, share: Share) -> None:
        if len(share.placement.local_shape) > 1 and share.dtype in _DTYPES[2:]:
            self._uses[share] = set()

    def note_use(self, share: Share, dtype: torch.dtype) -> None:
        if (uses := self._uses.get(share)) is not None and dtype not in uses:
            uses.add(dtype if dtype in _DTYPES else share.dtype)
            self.have_changed |= _cast_for(share, uses) != share.cast

    def agree(self) -> None:
        """Collective."""
        own = [dtype in uses for uses in self._uses.values() for dtype in _DTYPES]
        seen = iter(self._voters.largest(own))
        for share, uses in self._uses.items():
            uses.update(itertools.compress(_DTYPES, [next(seen) for _ in _DTYPES]))
            share.cast = _cast_for(share, uses)
        self.have_changed = False


def _cast_for(share: Share, uses: Collection[torch.dtype]) -> torch.dtype | None:
    narrower = [dtype for dtype in uses if dtype.itemsize < share.dtype.itemsize]
    return narrower[0] if len(narrower) == len(uses) == 1 else None

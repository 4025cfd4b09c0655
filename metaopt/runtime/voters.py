"""A group for small votes that some rank may fail to join."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

from metaopt.comm.deadlock import expecting_all
from metaopt.comm.group import Group
from metaopt.parameters.link import Link
from metaopt.topology import AXES

_groups = weakref.WeakKeyDictionary[Link, Group]()


class Voters:
    """Collective to make. All ranks of a composed model.

    Nothing else is sent on their group. So a rank that has gone on to another collective meets no
    vote there, and all get a `ClusterError` in which `waits` completes "Rank 0 ...".
    """

    def __init__(self, link: Link, waits: str) -> None:
        if link not in _groups:
            partition, groups = link.topology.grid.partition(*AXES), link.topology.process_groups
            _groups[link] = groups.private(partition, torch.device("cpu"))
        self.group, self._waits = _groups[link], waits

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """Collective."""
        with expecting_all(self.group, self._waits):
            return self.group.largest(numbers)

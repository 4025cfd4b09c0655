"""Notices a parameter that changes though no optimizer trains it, as a teacher's may."""

from __future__ import annotations

import torch

from metaopt.comm.group import Group
from metaopt.parameters.drift import checksum, is_plain
from metaopt.parameters.placement import inner_tensors, stored_values
from metaopt.parameters.table import ParameterTable


class FrozenValues:
    """It keeps checksums, since an edit through `.data` leaves no other mark."""

    def __init__(self, table: ParameterTable) -> None:
        self._table = table
        self.note()

    def note(self) -> None:
        """The present values are those that a restart of the script would have."""
        self._checksums = {tensor: _checksums(tensor) for tensor in self._untrained()}

    def unchanged(self, group: Group) -> set[torch.Tensor]:
        """Collective. The parameters that were never trained, and have changed on no rank."""
        tensors = list(self._table.model.parameters())
        untrained = set(self._untrained())
        changed = [t not in untrained or self._checksums.get(t) != _checksums(t) for t in tensors]
        return {t for t, flag in zip(tensors, group.largest(changed), strict=True) if not flag}

    def _untrained(self) -> list[torch.Tensor]:
        return [p for p in self._table.model.parameters() if not self._table.find(p)]


def _checksums(tensor: torch.Tensor) -> list[int]:
    parts = inner_tensors(tensor).values() or [tensor]
    return [checksum(stored_values(part)) for part in parts if is_plain(part)]

"""The weights at which the replicas last met."""

from __future__ import annotations

from collections.abc import Set

import torch

from metaopt.parameters.shard import Piece
from metaopt.plugin.tiers.bundle import Bundle


class Anchor:
    """This rank's share of a bundle's anchor, and of its block velocity.

    Args:
        comm_dtype: A half-precision dtype. Only differences from the anchor are small enough to
            be sent in it, and to take one, a rank needs the other replicas' shares too.
    """

    def __init__(
        self, bundle: Bundle, keeps_velocity: bool, comm_dtype: torch.dtype | None
    ) -> None:
        self._bundle, self._group, self._comm_dtype = bundle, bundle.replicas, comm_dtype
        rows = bundle.rows()
        self._values = rows[self._group.rank].clone()
        self._rows = rows.clone() if comm_dtype else None
        self.velocity = self._values.new_zeros(len(self._values) if keeps_velocity else 0)

    def drift(self) -> torch.Tensor:
        """Collective. This rank's share of the anchor less the mean of the replicas' weights."""
        if self._comm_dtype is None:
            return self._values - self._mean(self._bundle.rows())
        if self._group.largest([self._rows is None])[0]:
            self._rows = self._gathered(self._values)
        assert self._rows is not None
        return self._mean((self._rows - self._bundle.rows()).to(self._comm_dtype))

    def move(self, direction: torch.Tensor, rate: float, names: Set[str]) -> None:
        """Collective. a ← a − rate·direction, then w ← a for these parameters."""
        if self._comm_dtype is None:
            rows = self._gathered(self._values.sub_(direction, alpha=rate))
        else:
            assert self._rows is not None
            rows = self._rows.sub_(self._gathered((direction * rate).to(self._comm_dtype)))
            self._values.copy_(rows[self._group.rank])
        self._bundle.spread(rows, names)

    def restart(self, names: Set[str]) -> None:
        """a ← w and s ← 0, for these parameters."""
        if any(shard.name in names for shard in self._bundle.shards):
            mask, own = self._bundle.mask(names), self._bundle.rows()[self._group.rank]
            torch.where(mask, own, self._values, out=self._values)
            if len(self.velocity):
                self.velocity.masked_fill_(mask, 0)
            self.note_load()

    def note_load(self) -> None:
        """The share has been written to, so the copy of the other replicas' shares is stale."""
        self._rows = None

    def pieces(self) -> list[Piece]:
        velocity = self._bundle.pieces("velocity", self.velocity) if len(self.velocity) else []
        return self._bundle.pieces("anchor", self._values) + velocity

    def _mean(self, rows: torch.Tensor) -> torch.Tensor:
        if width := rows.shape[1]:
            flat = rows.view(-1)
            self._group.start_reduce_scatter(flat, range(0, len(flat) + 1, width)).wait()
        return rows[self._group.rank].to(self._values.dtype) / self._group.size

    def _gathered(self, share: torch.Tensor) -> torch.Tensor:
        rows = share.new_empty(self._group.size, len(share))
        rows[self._group.rank] = share
        if len(share):
            self._group.gather_rows(rows)
        return rows

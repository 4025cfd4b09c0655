"""An anchor of which every replica has a copy, so that only the block's change need travel."""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import Any

import torch

from metaopt.comm.exchange import Message
from metaopt.parameters.shard import Piece, SolePiece
from metaopt.plugin.tiers import codes
from metaopt.plugin.tiers.bundle import Bundle


class WholeAnchor:
    """This rank's share, within its replica, of a bundle's anchor and of what goes with it.

    Args:
        comm_dtype: Codes can't be summed on the way, so every replica gets every other's.
        is_delayed: Whether a mean change is kept for a while before it is applied.
    """

    def __init__(
        self, bundle: Bundle, keeps_velocity: bool, comm_dtype: str | None, is_delayed: bool
    ) -> None:
        self.bundle, self.values = bundle, bundle.rows()[0].clone()
        self._comm_dtype = None if self.values.is_complex() else comm_dtype
        self.bits = codes.BITS.get(self._comm_dtype or "")
        self.runs: codes.Runs | None = None
        self.velocity = self._zeros(keeps_velocity)
        self._remainder = self._zeros(self._comm_dtype is not None)
        """What rounding took from this replica's last change. It joins the next."""
        self._is_delayed, self.drift = is_delayed, self._zeros(is_delayed)
        """The mean change, from its arrival until it is applied."""

    def change(self) -> torch.Tensor:
        change = self.values - self.bundle.rows()[0]
        return change.add_(self._remainder) if self._comm_dtype else change

    def message(self, change: torch.Tensor, largest: torch.Tensor) -> Message:
        """`largest` has an entry for every block."""
        if self._comm_dtype is None:
            return Message(summed=[change])
        if self.bits and self.runs:
            scales = largest[self.runs.blocks]
            shares = change / self.runs.for_elements(scales).clamp_(min=torch.finfo().tiny)
            parts = [codes.encode(shares.clamp_(-1, 1), self.bits), scales]
        else:
            parts = [change.to(getattr(torch, self._comm_dtype))]
        self._next_remainder = change.sub_(self._decode(*parts))
        return Message(gathered=parts)

    def receive(self, count: int, sums: Iterator[torch.Tensor], rows: Iterator[Any]) -> None:
        """Take this anchor's parts from the front of what the replicas have exchanged."""
        if self._comm_dtype is None:
            total = next(sums)
        else:
            total = torch.zeros_like(self.values)
            for parts in zip(*(next(rows) for _ in range(2 if self.bits else 1)), strict=True):
                total += self._decode(*parts)
            self._remainder = self._next_remainder
        self.drift = total / count

    def move(
        self, direction: torch.Tensor, rate: float, names: Set[str], kept: Set[str], share: float
    ) -> None:
        """Collective. a ← a − rate·direction, then w ← a for `names`, but for `kept`'s `share`."""
        weights = self.values.sub_(direction, alpha=rate)
        if share:
            mixed = weights.lerp(self.bundle.rows()[0], share)
            weights = torch.where(self.bundle.mask(kept), mixed, weights)
        self.bundle.spread(weights[None], names)
        self.drift = self._zeros(self._is_delayed)

    def restart(self, names: Set[str]) -> None:
        """a ← w for these parameters, and the rest of their state becomes 0."""
        if any(shard.name in names for shard in self.bundle.shards):
            mask = self.bundle.mask(names)
            torch.where(mask, self.bundle.rows()[0], self.values, out=self.values)
            for each in filter(len, (self.velocity, self._remainder, self.drift)):
                each.masked_fill_(mask, 0)

    def pieces(self) -> list[Piece]:
        alike = {"anchor": self.values, "velocity": self.velocity, "in_flight": self.drift}
        pieces = [p for key, v in alike.items() if len(v) for p in self.bundle.pieces(key, v)]
        own = self.bundle.pieces("remainder", self._remainder) if len(self._remainder) else []
        return pieces + [SolePiece(*piece[:4], of_replica=True) for piece in own]

    def _decode(self, values: torch.Tensor, scales: torch.Tensor | None = None) -> torch.Tensor:
        if not (self.bits and self.runs) or scales is None:
            return values.to(self.values.dtype)
        return codes.decode(values, self.bits, self.values).mul_(self.runs.for_elements(scales))

    def _zeros(self, is_needed: bool) -> torch.Tensor:
        return self.values.new_zeros(len(self.values) if is_needed else 0)

"""The precise values behind shards that the model stores in half precision."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from metaopt import torch_private
from metaopt.comm.layout import flat_view, joined
from metaopt.comm.readback import Readback
from metaopt.optim.rounding import round_stochastically


class Stored(Protocol):
    """A shard, as far as its master must know it."""

    @property
    def name(self) -> str: ...

    @property
    def elements(self) -> range: ...

    @property
    def stored(self) -> torch.Tensor: ...


class MasterBlock:
    """The masters of several shards in one flat tensor, so that few operations serve them all.

    The model's own values take precedence, so that no edit of them is lost.

    Args:
        persistent: Whether the values are kept between updates. If not, they are made for each one,
            and rounded back so that small steps add up on average.
        offload: Whether they are kept in host memory. `read` then makes a copy on the device,
            which lasts until `release`.
    """

    def __init__(
        self, shards: Sequence[Stored], dtype: torch.dtype, persistent: bool, offload: bool
    ) -> None:
        self._shards, self._dtype, self._persistent = shards, dtype, persistent
        self._offload = offload and persistent
        stored = [shard.stored for shard in shards]
        self._device = stored[0].device
        self._forms = [(tensor.shape, tensor.stride()) for tensor in stored]
        self._starts = list(itertools.accumulate((t.numel() for t in stored), initial=0))
        self._kept: torch.Tensor | None = None
        self._values: torch.Tensor | None = None
        """While they are in use, and known to round to the model's values or to be newer."""
        self._read: set[int] = set()

    def read(self, position: int) -> torch.Tensor:
        if self._values is None:
            stored = self._stored()
            if self._persistent:
                values = self._keep().to(self._device, copy=self._offload)
                self._values = _take_edits(values, stored)
            else:
                self._values = stored.to(self._dtype)
        self._read.add(position)
        return self._values.as_strided(*self._forms[position], self._starts[position])

    def open_on_host(self) -> bool:
        """Have `read` give the host's own values, unless a copy on the device is in use."""
        if not self._offload or self._values is not None:
            return False
        self._values = _take_edits(self._keep(), Readback(self._stored()).wait())
        return True

    def load(self, position: int, flat: torch.Tensor) -> None:
        """Take values, in memory order, of which the model has or is about to get the rounding."""
        self.release()
        if self._persistent:
            self._keep()[self._span(position)].copy_(flat)

    def write_back(self, seed: str) -> None:
        """Round into the model the values that were read."""
        if self._values is None:
            return
        values, positions = self._values.to(self._device), sorted(self._read)
        targets = [flat_view(self._shards[position].stored) for position in positions]
        sources = [values[self._span(position)] for position in positions]
        if self._persistent or targets[0].dtype is not torch.bfloat16:
            torch_private.copy_all(targets, sources)
        else:
            for position, target, source in zip(positions, targets, sources, strict=True):
                shard = self._shards[position]
                own_seed, first = f"{shard.name} {seed}", shard.elements.start
                target.copy_(round_stochastically(source, own_seed, first))
        if not self._persistent:
            self.release()

    def release(self) -> None:
        if self._offload and self._values is not None and self._values is not self._kept:
            self._keep().copy_(self._values)
        self._values = None
        self._read.clear()

    def _keep(self) -> torch.Tensor:
        if self._kept is None:
            with torch.inference_mode(False):
                self._kept = torch.empty(
                    self._starts[-1],
                    dtype=self._dtype,
                    device="cpu" if self._offload else self._device,
                    pin_memory=self._offload and self._device.type == "cuda",
                ).fill_(math.nan)  # It equals no value of the model's, so those are taken.
        return self._kept

    def _stored(self) -> torch.Tensor:
        return joined([shard.stored for shard in self._shards])

    def _span(self, position: int) -> slice:
        return slice(self._starts[position], self._starts[position + 1])


class Master(NamedTuple):
    """One shard's place in a block."""

    block: MasterBlock
    position: int


def _take_edits(values: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
    """No version counter would show an edit through `.data`, but the values do."""
    return torch.where(values.to(stored.dtype) == stored, values, stored, out=values)

"""The precise values behind a shard that the model stores in half precision."""

from __future__ import annotations

import torch

from metaopt.comm.layout import flat_view
from metaopt.optim.rounding import round_stochastically


class Master:
    """The model's own values take precedence, so that no edit of them is lost.

    Args:
        persistent: Whether the values are kept between updates. If not, they are made for each one,
            and rounded back so that small steps add up on average.
    """

    def __init__(self, dtype: torch.dtype, persistent: bool) -> None:
        self.dtype = dtype
        self.persistent = persistent
        self._values: torch.Tensor | None = None
        self._in_use = False

    def read(self, stored: torch.Tensor) -> torch.Tensor:
        if self._values is None:
            self._values = stored.detach().to(self.dtype)
        elif not self._in_use:
            # No version counter would show an edit through `.data`, but the values do.
            intact = self._values.to(stored.dtype) == stored
            torch.where(intact, self._values, stored.detach(), out=self._values)
        self._in_use = True
        return self._values

    def load(self, stored: torch.Tensor, flat: torch.Tensor) -> None:
        """Take values, in memory order, of which the model has or is about to get the rounding."""
        if self.persistent:
            self._values = torch.empty_like(stored, dtype=self.dtype)
            flat_view(self._values).copy_(flat)
        self.release()

    def write_back(self, stored: torch.Tensor, seed: str, first: int) -> None:
        if not self._in_use or self._values is None:
            return
        if self.persistent or stored.dtype is not torch.bfloat16:
            stored.copy_(self._values)
        else:
            flat_view(stored).copy_(round_stochastically(flat_view(self._values), seed, first))
        if not self.persistent:
            self.release()

    def release(self) -> None:
        self._in_use = False
        if not self.persistent:
            self._values = None
